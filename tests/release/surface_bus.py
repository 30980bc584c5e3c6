"""The public subjects with their requests and replies, and the events, one fact a line."""

import typing

import msgspec
from msgspec import inspect as shapes

import dsec
from dsec_events import calls, events, grades, jobs, nodes, past, projects, requests, subjects
from tests.release.surface_python import exported

CALLS = {
    subjects.CREATE: (requests.Create, requests.SandboxInfo, requests.GroupInfo),
    subjects.GET: (requests.Identify, requests.SandboxInfo),
    subjects.LIST: (requests.List, requests.Page),
    subjects.PAUSE: (requests.Change, requests.SandboxInfo),
    subjects.RESUME: (requests.Change, requests.SandboxInfo),
    subjects.RENEW: (requests.Renew, requests.SandboxInfo),
    subjects.ACKNOWLEDGE: (requests.Identify,),
    subjects.GRADE: (grades.GradeRequest, dsec.Grade),
    subjects.REWARD: (grades.Reward, requests.SandboxInfo),
    subjects.STOP: (requests.Identify, requests.SandboxInfo, requests.GroupInfo),
    subjects.JOB_GET: (jobs.NameJob, jobs.JobInfo),
    subjects.JOB_LIST: (requests.Call, jobs.Jobs),
    subjects.JOB_PAUSE: (jobs.ChangeJob, jobs.JobInfo),
    subjects.JOB_RESUME: (jobs.ChangeJob, jobs.JobInfo),
    subjects.JOB_STOP: (jobs.ChangeJob, jobs.JobInfo),
    subjects.JOB_RENEW: (jobs.RenewLease, jobs.JobInfo),
    subjects.JOB_RELEASE: (jobs.NameJob, jobs.JobInfo),
    subjects.STATUS: (requests.Call, requests.Status),
    subjects.NODE_ADD: (nodes.AddNode, nodes.NodeInfo),
    subjects.NODE_GET: (nodes.NameNode, nodes.NodeInfo),
    subjects.NODE_LIST: (requests.Call, nodes.Nodes),
    subjects.NODE_REMOVE: (nodes.RemoveNode,),
    subjects.DRAIN: (nodes.Drain, nodes.NodeInfo),
    subjects.UNDRAIN: (nodes.NameNode, nodes.NodeInfo),
    subjects.IMAGE_UPLOAD: (requests.Chunk, requests.Received),
    subjects.IMAGE_DOWNLOAD: (requests.ReadLayer, requests.Part),
    subjects.IMAGE_PACK: (requests.Pack, requests.Packing),
    subjects.IMAGE_FIND_LAYER: (requests.FindLayer, requests.LayerInfo),
    subjects.IMAGE_TAG: (requests.TagImage, requests.ImageInfo),
    subjects.IMAGE_GC: (requests.Collect, requests.Collected),
    subjects.IMAGE_LIST: (requests.Call, requests.Images),
    subjects.IMAGE_INSPECT: (requests.NameImage, requests.ImageInfo),
    subjects.IMAGE_REMOVE: (requests.NameImage, requests.ImageInfo),
    subjects.PROJECT_CREATE: (projects.CreateProject, projects.CredentialInfo),
    subjects.PROJECT_GET: (projects.NameProject, projects.ProjectInfo),
    subjects.PROJECT_LIST: (requests.Call, projects.Projects),
    subjects.PROJECT_SET_QUOTA: (projects.SetQuota, projects.ProjectInfo),
    subjects.PROJECT_REMOVE: (projects.RemoveProject,),
    subjects.PROJECT_ISSUE: (projects.IssueCredential, projects.CredentialInfo),
    subjects.PROJECT_REVOKE: (projects.RevokeCredential,),
    subjects.SQL: (requests.Sql, requests.Table),
    subjects.PARQUET: (requests.ReadParquet, requests.Part),
    subjects.CANCEL: (requests.Identify,),
    subjects.HISTORY: (requests.Recall, requests.History),
    subjects.PAYLOAD: (requests.ReadPayload, requests.Part),
    subjects.STEPS: (past.ReadSteps, past.Steps),
    subjects.STATE: (past.ReadState, past.PastState),
}
"""Each call's request, and then what it may be answered with."""

_NODE_REPLIES = {
    (calls.StepCall, calls.Wait): calls.StepState,
    (calls.Put, calls.Push): calls.Taken,
    (calls.Collect, calls.Read, calls.Connect, calls.Pull): calls.Piece,
    (calls.Resize, calls.Close, calls.Screenshot, calls.Entrust): calls.Done,
    calls.Output: calls.Spans,
    calls.Stat: calls.Listing,
    calls.Describe: calls.Makeup,
    calls.ReadConsole: calls.Span,
    calls.Outline: calls.Outlined,
}
for verb, call in calls.BY_VERB.items():
    [reply] = (reply for kinds, reply in _NODE_REPLIES.items() if issubclass(call, kinds))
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
