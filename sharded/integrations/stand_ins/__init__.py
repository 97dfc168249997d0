"""`sharded run`: a script that was written for DDP, FSDP or DeepSpeed gets sharded forms of what it uses.

command, flags, script        the command line, and running a file as `python` does
session                       the options in force, and what rank zero prints
installing                    what is replaced, and when
ddp, joining, zero, pickles   the stand-ins for torch
fairscale, accelerate, ...    those for other libraries, each imported only once a script uses that library
settings/                     from FSDP's and DeepSpeed's settings to options
"""
