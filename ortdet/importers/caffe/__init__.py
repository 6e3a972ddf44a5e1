"""Caffe models: a .prototxt, and its .caffemodel."""

from pathlib import Path

from ortdet.contract.errors import OrtdetError
from ortdet.importers.caffe import single_stage, two_stage, weighted
from ortdet.importers.caffe.caffemodel import Caffemodel, listed, zeros
from ortdet.importers.caffe.net import Net
from ortdet.importers.caffe.node import Node
from ortdet.importers.caffe.prototxt import read_prototxt
from ortdet.importers.imported import Imported
from ortdet.recipe.draft import Draft, merge
from ortdet.recipe.schema import Source

_USUAL_NORMALISATION = """
Look in the script that trained or ran the model. The usual values are:
  SSD-VGG, RefineDet     --mean 104,117,123 --std 1
  MobileNet-SSD          --mean 127.5 --std 127.5
  Faster R-CNN, R-FCN    --mean 102.9801,115.9465,122.7717 --std 1"""


def import_caffe(source: Source, folder: Path, plain: bool) -> Imported:
    path = folder / source.model
    if source.batch_norm is not None:
        raise OrtdetError(f"source.batch_norm is for Darknet; {path.name} states its own epsilon.")
    prototxt, files = read_prototxt(path), [path]
    weights = None
    if source.weights is not None:
        files.append(folder / source.weights)
        weights = Caffemodel(files[-1])
    net = Net(prototxt, path.name, source.input, weights or zeros)
    learned = [node for node in net.nodes if weighted.has_weights(node)]
    notes = weights.assign(learned) if weights else []
    for node in net.of_type("BatchNorm"):
        if not weighted.uses_stored_statistics(node):
            notes.append(
                "Some BatchNorm layers do not use their stored statistics, so each image is "
                "normalised by its own. If that is left from training, set use_global_stats: true."
            )
    draft, fed_heads = implied_recipe(net, notes), {}
    if draft.get("head", {}).get("family") == "ssd":
        fed_heads = single_stage.own_bottoms(net.of_type("DetectionOutput")[0], draft["head"])
    return Imported(
        net.network(fold=weights is not None and not plain),
        files,
        draft,
        notes,
        _USUAL_NORMALISATION,
        fed_heads=fed_heads,
        lacks_weights=weights is None and bool(learned),
    )


def implied_recipe(net: Net, notes: list[str]) -> Draft:
    """What the file's input and detection layers say."""
    declared = net.inputs.get(net.image)
    image = declared.image_table(net.file) if declared else {}
    if declared and declared.reframes:
        notes.append(
            "The data layer crops, mirrors or pads its photos. The converted file does not: "
            "it fits the whole photo as --size and --resize say."
        )
    proposal = _only(net.of_type("Proposal", "Python"))
    output = _only(net.of_type("DetectionOutput", "CenternetOutput"))
    if proposal and output and output.type != "DetectionOutput":
        raise output.error(f'cannot be combined with the proposal layer "{proposal.name}".')
    if proposal:
        draft = two_stage.faster_rcnn(net, proposal, output, notes)
    elif output is None:
        draft = {}
    elif output.type == "DetectionOutput":
        draft = single_stage.ssd(net, output, notes)
    else:
        draft = single_stage.centernet(net, output, notes)
    if last := output or proposal:
        ends = [node for node in net.nodes if not any(net.readers[top] for top in node.tops)]
        read = draft["head"].get("roi", {})
        used = {last, *net.after(read[key] for key in ("scores", "deltas") if key in read)}
        used |= {net.producers.get(read.get("deltas"), last)}
        if unused := [node.name for node in ends if node not in used]:
            notes.append(f"No box depends on {listed(unused)}, so that is left out.")
    return merge({"image": image}, draft)


def _only(nodes: list[Node]) -> Node | None:
    if len(nodes) > 1:
        raise nodes[1].error(
            f'is a second detection layer after "{nodes[0].name}". A converted file has one: '
            "remove the other from a copy of the .prototxt."
        )
    return nodes[0] if nodes else None
