"""The public subjects with their requests and replies, and the events, one fact a line."""

import typing

import msgspec
from msgspec import inspect as shapes

import dsec
from dsec_events.api import (
    compositions,
    control_calls,
    follow,
    grades,
    grading_calls,
    jobs,
    networks,
    node_calls,
    node_verbs,
    nodes,
    notes,
    past_calls,
    projects,
    savepoint_calls,
    subjects,
    volumes,
)
from dsec_events.model import events
from tests.release.surface_python import exported

CALLS = {
    subjects.CREATE: (control_calls.Create, control_calls.SandboxInfo, control_calls.GroupInfo),
    subjects.GET: (control_calls.SandboxRef, control_calls.SandboxInfo),
    subjects.LIST: (control_calls.List, control_calls.Page),
    subjects.PAUSE: (control_calls.PauseOrResume, control_calls.SandboxInfo),
    subjects.RESUME: (control_calls.PauseOrResume, control_calls.SandboxInfo),
    subjects.RENEW: (control_calls.Renew, control_calls.SandboxInfo),
    subjects.ACKNOWLEDGE: (control_calls.SandboxRef,),
    subjects.NOTE: (notes.LateNote,),
    subjects.GRADE: (grades.GradeRequest, dsec.Grade),
    subjects.REWARD: (grades.Reward, control_calls.SandboxInfo),
    subjects.STOP: (control_calls.SandboxRef, control_calls.SandboxInfo, control_calls.GroupInfo),
    subjects.COMPOSITION_CREATE: (compositions.CreateComposition, compositions.CompositionInfo),
    subjects.COMPOSITION_GET: (compositions.CompositionRef, compositions.CompositionInfo),
    subjects.COMPOSITION_PAUSE: (compositions.ChangeComposition, compositions.CompositionInfo),
    subjects.COMPOSITION_RESUME: (compositions.ChangeComposition, compositions.CompositionInfo),
    subjects.COMPOSITION_STOP: (compositions.ChangeComposition, compositions.CompositionInfo),
    subjects.JOB_GET: (jobs.JobRef, jobs.JobInfo),
    subjects.JOB_LIST: (control_calls.Call, jobs.Jobs),
    subjects.JOB_PAUSE: (jobs.ChangeJob, jobs.JobInfo),
    subjects.JOB_RESUME: (jobs.ChangeJob, jobs.JobInfo),
    subjects.JOB_STOP: (jobs.ChangeJob, jobs.JobInfo),
    subjects.JOB_RENEW: (jobs.RenewLease, jobs.JobInfo),
    subjects.JOB_RELEASE: (jobs.JobRef, jobs.JobInfo),
    subjects.STATUS: (control_calls.Call, control_calls.Status),
    subjects.NODE_ADD: (nodes.AddNode, nodes.NodeInfo),
    subjects.NODE_GET: (nodes.NodeRef, nodes.NodeInfo),
    subjects.NODE_LIST: (control_calls.Call, nodes.Nodes),
    subjects.NODE_REMOVE: (nodes.RemoveNode,),
    subjects.DRAIN: (nodes.Drain, nodes.NodeInfo),
    subjects.UNDRAIN: (nodes.NodeRef, nodes.NodeInfo),
    subjects.IMAGE_UPLOAD: (control_calls.UploadChunk, control_calls.UploadAck),
    subjects.IMAGE_DOWNLOAD: (control_calls.ReadLayer, control_calls.DownloadChunk),
    subjects.IMAGE_PACK: (control_calls.Pack, control_calls.Packing),
    subjects.IMAGE_FIND_LAYER: (control_calls.FindLayer, control_calls.LayerInfo),
    subjects.IMAGE_TAG: (control_calls.TagImage, control_calls.ImageInfo),
    subjects.IMAGE_GC: (control_calls.CollectGarbage, control_calls.GarbageCollected),
    subjects.IMAGE_LIST: (control_calls.Call, control_calls.Images),
    subjects.IMAGE_INSPECT: (control_calls.ImageRef, control_calls.ImageInfo),
    subjects.IMAGE_ADD_NAME: (control_calls.AddImageName, control_calls.ImageInfo),
    subjects.IMAGE_REMOVE: (control_calls.ImageRef, control_calls.ImageInfo),
    subjects.VOLUME_CREATE: (volumes.CreateVolume, volumes.VolumeInfo),
    subjects.VOLUME_GET: (volumes.VolumeRef, volumes.VolumeInfo),
    subjects.VOLUME_LIST: (control_calls.Call, volumes.VolumeList),
    subjects.VOLUME_REMOVE: (volumes.RemoveVolume,),
    subjects.NETWORK_CREATE: (networks.CreateNetwork, networks.NetworkInfo),
    subjects.NETWORK_GET: (networks.NetworkRef, networks.NetworkInfo),
    subjects.NETWORK_LIST: (control_calls.Call, networks.NetworkList),
    subjects.NETWORK_REMOVE: (networks.RemoveNetwork,),
    subjects.PROJECT_CREATE: (projects.CreateProject, projects.CredentialInfo),
    subjects.PROJECT_GET: (projects.ProjectRef, projects.ProjectInfo),
    subjects.PROJECT_LIST: (control_calls.Call, projects.Projects),
    subjects.PROJECT_SET_QUOTA: (projects.SetQuota, projects.ProjectInfo),
    subjects.PROJECT_REMOVE: (projects.RemoveProject,),
    subjects.PROJECT_ISSUE: (projects.IssueCredential, projects.CredentialInfo),
    subjects.PROJECT_REVOKE: (projects.RevokeCredential,),
    subjects.SQL: (control_calls.Sql, control_calls.Table),
    subjects.PARQUET: (control_calls.ReadParquet, control_calls.DownloadChunk),
    subjects.CANCEL: (control_calls.SandboxRef,),
    subjects.HISTORY: (control_calls.GetHistory, control_calls.History),
    subjects.PAYLOAD: (control_calls.ReadPayload, control_calls.DownloadChunk),
    subjects.IMAGE_FROM_SAVEPOINT: (savepoint_calls.BuildLayer, savepoint_calls.SavepointLayer),
    subjects.IMAGE_DIFF: (savepoint_calls.ReadDiffs, savepoint_calls.FileDiffs),
    subjects.SAVEPOINTS: (savepoint_calls.ReadSavepoints, savepoint_calls.Savepoints),
    subjects.STEPS: (past_calls.ReadSteps, past_calls.Steps),
    subjects.FOLLOW: (follow.FollowJob, follow.JobUpdates),
    subjects.STATE: (past_calls.ReadState, past_calls.PastState),
}
"""Each call's request, and then what it may be answered with."""

_NODE_REPLIES = {
    node_calls.RunMany: node_calls.StepStates,  # before `StepCall`, which it is too
    (node_calls.StepCall, node_calls.Wait): node_calls.StepState,
    (node_calls.Put, node_calls.Push): node_calls.ChunkAck,
    (
        node_calls.ReadOutputFile,
        node_calls.Read,
        node_calls.Connect,
        node_calls.Pull,
    ): node_calls.PipeChunk,
    (
        node_calls.Resize,
        node_calls.Close,
        node_calls.Screenshot,
        node_calls.Entrust,
    ): node_calls.Done,
    node_calls.Output: node_calls.Spans,
    node_calls.FindPid: node_calls.Pid,
    node_calls.Stat: node_calls.Listing,
    node_calls.Describe: node_calls.ResolvedSpec,
    node_calls.ReadConsole: node_calls.Span,
    grading_calls.Outline: grading_calls.Outlined,
    grading_calls.CheckMounts: grading_calls.CheckedMounts,
    grading_calls.CompareLayers: grading_calls.ComparedLayers,
    grading_calls.ListPorts: grading_calls.MainPorts,
    grading_calls.ListReads: grading_calls.Reads,
    grading_calls.Observe: grading_calls.ServiceState,
    node_calls.Stats: node_calls.SandboxStats,
    savepoint_calls.FindHeldSecrets: savepoint_calls.HeldSecrets,
    savepoint_calls.FindSavepoints: savepoint_calls.Savepoints,
    (node_calls.Watch, node_calls.ReadWatch): node_calls.FileEvents,
    node_calls.ListRunning: node_calls.RunningSteps,
    node_calls.WatchMain: node_calls.MainStatus,
    node_calls.CountSteps: node_calls.StepCount,
    node_calls.MaskJson: node_calls.MaskedJson,
}
for verb, call in node_verbs.BY_VERB.items():
    reply = next(reply for kinds, reply in _NODE_REPLIES.items() if issubclass(call, kinds))
    CALLS[subjects.node_call("NODE", verb)] = (call, reply)

EVENTS = typing.get_args(events.AnyEvent)


def call_facts():
    for call, (request, *replies) in CALLS.items():
        yield (subject := subjects.public(call))
        yield from (f"{subject} takes {each}" for each in fields(request, defaults=True))
        yield from (f"{subject} gives {each}" for reply in replies for each in fields(reply))


def event_facts():
    for event in EVENTS:
        yield (kind := event.__struct_config__.tag)
        yield from (f"{kind} {each}" for each in fields(event))


def fields(kind, *, defaults=False):
    """Each field by its path and its JSON type, with those of the objects inside it.

    A type that Python's users have too is only named: their lines spell it out.
    """
    if kind in exported().values():
        yield kind.__name__
        return
    for path, field, _ in walk(shapes.type_info(kind), known=tuple(exported().values())):
        yield f"{path}: {_spelled(field.type)}{_default(field) if defaults else ''}"


def walk(shape, path="", known=()):
    match shape:
        case shapes.StructType() | shapes.DataclassType() if shape.cls not in known:
            for field in shape.fields:
                yield (inner := f"{path}.{field.encode_name}".lstrip(".")), field, shape
                yield from walk(field.type, inner, (*known, shape.cls))
        case shapes.UnionType(types=inside) | shapes.TupleType(item_types=inside):
            for each in inside:
                yield from walk(each, path, known)
        case shapes.CollectionType(item_type=inside) | shapes.DictType(value_type=inside):
            yield from walk(inside, f"{path}[]", known)
        case shapes.Metadata():
            yield from walk(shape.type, path, known)


def _spelled(shape):
    match shape:
        case shapes.StructType():
            name = shape.cls.__name__ if shape.cls in exported().values() else "object"
            order = ", ".join(field.name for field in shape.fields)
            return f"{name} as an array ({order})" if shape.array_like else name
        case shapes.UnionType():
            return " | ".join(sorted(map(_spelled, shape.types)))
        case shapes.CollectionType():
            return f"[{_spelled(shape.item_type)}]"
        case shapes.TupleType():
            return f"[{', '.join(map(_spelled, shape.item_types))}]"
        case shapes.DictType():
            return f"{{{_spelled(shape.value_type)}}}"
        case shapes.LiteralType():
            return " | ".join(map(repr, shape.values))
        case shapes.Metadata():
            return _spelled(shape.type)
        case shapes.NoneType():
            return "null"
    return type(shape).__name__.removesuffix("Type").lower()


def _default(field):
    if field.default is msgspec.NODEFAULT:
        return ", required" if field.required else ""
    return f" = {msgspec.json.encode(field.default).decode()}"
