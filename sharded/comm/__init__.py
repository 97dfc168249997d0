"""Gathering and reducing buckets, and the control channel. Nothing here knows of modules or autograd."""

from sharded.comm.bulk import BulkChannel
from sharded.comm.channel import PeerFailure, PeerTimeout, Superseded
from sharded.comm.gather import Gather, GatherItem
from sharded.comm.grid import Grid
from sharded.comm.launch import Job, init
from sharded.comm.offload import CopyStream
from sharded.comm.reduce import Reduce, ReduceItem
from sharded.comm.route import Route
from sharded.comm.service import Answer
from sharded.comm.staged import StagedReduce
from sharded.comm.stopwatch import Stopwatch
from sharded.comm.streams import HomeStream, record_on
from sharded.comm.threads import in_thread
from sharded.comm.transfer import Stages, Transfer, Wait, all_at_once, only
from sharded.comm.transports import Transport
from sharded.comm.world import World

__all__ = [
    "Answer",
    "BulkChannel",
    "CopyStream",
    "Gather",
    "GatherItem",
    "Grid",
    "HomeStream",
    "Job",
    "PeerFailure",
    "PeerTimeout",
    "Reduce",
    "ReduceItem",
    "Route",
    "StagedReduce",
    "Stages",
    "Stopwatch",
    "Superseded",
    "Transfer",
    "Transport",
    "Wait",
    "World",
    "all_at_once",
    "in_thread",
    "init",
    "only",
    "record_on",
]
