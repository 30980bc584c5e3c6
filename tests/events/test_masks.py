from hypothesis import given
from hypothesis import strategies as st

from dsec_events.masking.masks import RUN, Mask

values = st.lists(st.text("ab", min_size=4, max_size=7), min_size=1, max_size=3)
chunks = st.lists(st.text("ab*.", max_size=12).map(str.encode), max_size=8)


def mask_chunks(mask, parts):
    return [b"".join(column) for column in zip(*mask.mask_chunks(parts), strict=True)]


@given(values, chunks, st.integers(0, 60), st.integers(0, 60))
def test_any_window_comes_back_and_chunks_make_no_difference(values, chunks, offset, length):
    mask, whole = Mask({f"S{n}": value for n, value in enumerate(values)}), b"".join(chunks)
    masked, table = mask_chunks(mask, chunks)
    assert [masked, table] == mask_chunks(mask, [whole])
    assert len(masked) == len(whole)
    assert not any(value.encode() in masked for value in values)
    window = slice(offset, offset + length)
    runs = len(table) // RUN.size
    restored = mask.unmask(masked[window], offset, runs, lambda at, size: table[at : at + size])
    assert restored == whole[window]


@given(st.lists(st.sampled_from(["[secret ", "[secret", "KEY", "]", " ", " abc", "\udcff"])))
def test_exact_text_comes_back_whatever_it_had(pieces):
    mask, text = Mask({"KEY": " abc"}), "".join(pieces)
    assert " abc" not in mask.exact_text(text)
    assert mask.unmask_exact_text(mask.exact_text(text)) == text


def test_text_names_the_secret_and_a_very_short_one_is_left():
    mask = Mask({"KEY": "a.b*c", "LONGER": "a.b*c!", "ON": "1"})
    assert mask.text("1 a.b*c a.b*c! axbc \udcff") == "1 [secret KEY] [secret LONGER] axbc \udcff"


def test_a_password_and_a_layers_secrets_are_masked_and_outlast_a_new_key():
    own = {"A": "é", "URL": "postgres://é:p%40ssw0rd1@h/db"}
    of_layers = [("KEY", "first"), ("KEY", "second"), ("KEY", "first")]
    mask = Mask(own, of_layers=of_layers)
    text = f"{own['URL']} p%40ssw0rd1 p@ssw0rd1 first second"
    assert mask.text(text) == (
        "[secret URL] [secret URL:part] [secret URL:part:decoded] [secret layer:KEY] "
        "[secret layer:KEY_2]"
    )
    masked, table = mask_chunks(mask, [text.encode()])
    assert set(masked) == set(b"* ")
    later = Mask(own, passed=[("NEW", "a-later-key")], of_layers=of_layers)
    restored = later.unmask(masked, 0, 5, lambda at, size: table[at : at + size])
    assert restored == text.encode()
