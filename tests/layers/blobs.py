from dsec_layers.manifest import describe, publish_layer


def payload(store, digest):
    with store.open(digest) as file:
        return file.read()


def as_layer(store, data):
    """Publish any bytes as a layer, for tests that do not mount it."""
    with store.scratch() as folder:
        (folder / "layer").write_bytes(data)
        return publish_layer(store, folder / "layer", describe(folder / "layer"))
