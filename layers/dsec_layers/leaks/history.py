"""Which of a repository's objects belong to HEAD's history, and what leads beyond it."""

from collections.abc import Iterable, Iterator

from dsec_layers.leaks.confined import Git
from dsec_layers.leaks.files import shown
from dsec_layers.leaks.repository import Oid, Repository, is_ref_name

MAX_NAMED = 3


class History:
    def __init__(self, repository: Repository, git: Git) -> None:
        self._repository = repository
        self._kinds = git.kinds()
        self.objects: dict[Oid, None] = {}
        """In git's own order, which packs best. What is staged is among them."""
        for number, checkout in enumerate(repository.checkouts):
            self.objects |= dict.fromkeys(git.history(checkout.head, number))

        tags = {
            name: oid
            for name, oid in repository.refs.items()
            if name.startswith(b"refs/tags/") and is_ref_name(name)
        }
        if annotated := sorted({oid for oid in tags.values() if self._kinds.get(oid) == b"tag"}):
            within = [tag for tag, target in git.peel(annotated).items() if target in self.objects]
            self.objects |= dict.fromkeys(git.tag_chains(within))

        self.refs = {name: oid for name, oid in tags.items() if oid in self.objects}
        """The tags within the history, and the branches that are checked out."""
        self.refs |= {c.branch: c.head for c in repository.checkouts if c.branch and c.head}

    def beyond(self) -> Iterator[str]:
        """A phrase for each kind of thing that lies beyond the history, or leads there."""
        repository = self._repository
        if extra := [kind for oid, kind in self._kinds.items() if oid not in self.objects]:
            yield f"{_count(len(extra), 'object')} ({_count(extra.count(b'commit'), 'commit')})"
        # A loose ref overrides a packed one, whose line stays where anyone can read it.
        refs = (*repository.refs.items(), *repository.packed_refs.items())
        if names := {name for name, oid in refs if oid not in self.objects}:
            yield f"{_count(len(names), 'ref')} ({_some(names)})"

        reflog_lines, others = 0, set()
        for path, oids in repository.mentions():
            if not all(oid in self.objects for oid in oids):
                name = path.removeprefix(repository.folder).lstrip(b"/")
                if b"logs" in name.split(b"/"):
                    reflog_lines += 1
                else:
                    others.add(name)
        if reflog_lines:
            yield _count(reflog_lines, "reflog line")
        if others:
            yield _some(others)
        if strays := sum(store.strays for store in repository.stores):
            yield f"{_count(strays, 'stray file')} among its objects"
        if extra and repository.lenders:
            yield f"alternates ({_some(b'/' + store.path for store in repository.lenders)})"
        if repository.absent_stores:
            yield f"alternates outside the image ({_some(repository.absent_stores)})"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _some(names: Iterable[bytes]) -> str:
    ordered = sorted(names)
    return ", ".join(map(shown, ordered[:MAX_NAMED])) + (", ..." if ordered[MAX_NAMED:] else "")
