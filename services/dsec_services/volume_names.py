"""What the names in a spec's `volumes` mean, and which nodes have them."""

from collections import defaultdict

from msgspec.structs import replace

from dsec_events.model.errors import Error, InvalidRequest, NotFound, Unavailable
from dsec_events.model.spec import Spec
from dsec_events.model.state import State
from dsec_events.model.volumes import Directory, Volume


def directories(state: State, project: str) -> dict[str, dict[str, Directory]]:
    """The published directories that a project may mount, by name and then by node."""
    found: dict[str, dict[str, Directory]] = defaultdict(dict)
    paths = _paths(state, project)
    for node_name, node in state.nodes.items():
        for name, directory in () if node.removed else node.capacity.directories.items():
            if directory.projects is None or not paths.isdisjoint(directory.projects):
                found[name][node_name] = directory
    return dict(found)


def sources(state: State, project: str, spec: Spec, node: str) -> dict[str, Volume | None]:
    """What an assignment tells the node of a spec's volumes."""
    if not spec.volumes:
        return {}
    published, names = directories(state, project), (each.name for each in spec.volume_mounts())
    there: dict[str, Volume | None] = {n: None for n in names if node in published.get(n, ())}
    managed = state.volumes_of(project, spec).items()
    return there | {name: replace(volume, labels={}) for name, volume in managed}


def nodes_with(state: State, project: str, spec: Spec) -> set[str]:
    """The nodes that have all of a spec's volumes, or could be given them."""
    homes = [nodes for nodes in _homes(state, project, spec).values() if nodes is not None]
    return set(state.nodes).intersection(*homes)


def why_unmountable(state: State, project: str, spec: Spec) -> Error | None:
    """Why no node can give a sandbox these volumes, however long it waits."""
    if not spec.volumes:
        return None
    homes, managed = _homes(state, project, spec), state.volumes_of(project, spec)
    for name, nodes in homes.items():
        if (volume := managed.get(name)) is None:
            if not nodes:
                return unknown(name)
        elif volume.layer and state.layer(project, volume.layer) is None:
            return NotFound(f"there is no layer {volume.layer}, which volume {name} starts from")
        elif volume.node is not None and (node := state.nodes[volume.node]).lost and not node.left:
            return Unavailable(
                f"volume {name} is on node {volume.node}, which is {node.state}. Bring the node "
                f"back, or give up the volume's files with `dsec volume rm {name}`"
            )
    if state.nodes and not nodes_with(state, project, spec):
        where = (f"{name} is on {', '.join(sorted(n))}" for name, n in homes.items() if n)
        return InvalidRequest(f"no node has all of these volumes: {'; '.join(where)}")
    return None


def unknown(name: str) -> NotFound:
    return NotFound(f"there is no volume {name}. Create it with `dsec volume create {name}`.")


def _homes(state: State, project: str, spec: Spec) -> dict[str, set[str] | None]:
    """The nodes that have each of a spec's volumes. `None` for one that has no node yet."""
    managed = state.volumes_of(project, spec)
    homes = {name: None if each.node is None else {each.node} for name, each in managed.items()}
    if others := {each.name for each in spec.volume_mounts()}.difference(managed):
        published = directories(state, project)
        homes |= {name: set(published.get(name, ())) for name in sorted(others)}
    return homes


def _paths(state: State, project: str) -> set[str]:
    """The paths of a project and of those above it, such as `team/ci`, `team` and `default`."""
    root, *below = reversed(state.self_and_ancestors(project))
    paths, names, parent = {root}, [], root
    for id in below:
        children = state.project(parent).children
        names += [name for name, child in children.items() if child == id]
        paths.add("/".join(names))
        parent = id
    return paths
