"""Which stage of a converted file a node belongs to, as its name shows."""

STAGES = RESIZE, BACKBONE, POSTPROCESSING = ("resize", "backbone", "post-processing")


def stage_of(node: str) -> str:
    """The nodes that the runtime adds for its own layouts count as backbone."""
    if node.startswith("ortdet/preprocess/"):
        return RESIZE
    return POSTPROCESSING if node.startswith("ortdet/") else BACKBONE
