"""Each public name has an example in its docstring, and those of the package itself run."""

import contextlib
import importlib
import inspect
import os
import pydoc
import re
import sys
import textwrap
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import sharded

CORE = ["sharded", "sharded.optim"]
INTEGRATIONS = [f"sharded.integrations.{name}" for name in ("accelerate", "lightning", "peft", "transformers")]


def example_of(thing):
    """From its own docstring, and never an inherited one."""
    found = re.search(r"^Example:\n((?:    .*\n?)+)", inspect.cleandoc(thing.__doc__ or ""), re.MULTILINE)
    return found and textwrap.dedent(found[1])


def examples_in(package):
    module = importlib.import_module(package)
    things = {name: getattr(module, name) for name in module.__all__}
    if module is sharded:
        things |= {"no_sync": sharded.ShardedModule.no_sync, "join": sharded.ShardedModule.join}
    return {name: example_of(thing) for name, thing in things.items() if not inspect.ismodule(thing)}


@pytest.mark.parametrize("package", CORE + INTEGRATIONS)
def test_each_public_name_has_an_example(package):
    for name, example in examples_in(package).items():
        assert example, f"Give {package}.{name} a section 'Example:' in its docstring."
        compile(example, name, "exec")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    def forward(self, x):
        return SimpleNamespace(loss=self.blocks(x).square().mean())


def names_for(example):
    import bitsandbytes

    model, batch, heads = sharded.ShardedModule(Network()), torch.ones(2, 4), torch.ones(1, 2, 3, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    model(batch).loss.backward()
    if "run/step-100" in example:
        sharded.save("run/step-100", model, optimizer, extra={"step": 100})
    return {
        **{module.__name__: module for module in (bitsandbytes, sharded, sys, torch, warnings)},
        **{"F": nn.functional, "DistributedSampler": torch.utils.data.DistributedSampler},
        **{"job": sharded.init(), "module": Network(), "model": model, "optimizer": optimizer, "step": 200},
        **{"batch": batch, "batches": [batch, batch], "dataset": batch, "query": heads, "key": heads, "value": heads},
        **{"engine": SimpleNamespace(generate=list), "prompts": []},
    }


def test_the_examples_of_the_package_run(ranks, tmp_path):
    def program():
        with contextlib.ExitStack() as stack:
            stack.callback(os.chdir, os.getcwd())
            os.chdir(tmp_path)
            stack.enter_context(warnings.catch_warnings())
            for package in CORE:
                for name, example in examples_in(package).items():
                    exec(compile(example, name, "exec"), names_for(example))

    ranks.on("gloo").run(program)
    assert (tmp_path / "out/model/model.safetensors").exists() and (tmp_path / "weights.pt").exists()


def test_help_on_the_wrapper_has_none_of_torchs_text_before_the_inherited_methods():
    ours = pydoc.render_doc(sharded.ShardedModule, renderer=pydoc.plaintext).split("Methods inherited from")[0]
    assert "Example:" in ours and "no_sync" in ours
    for name, method in vars(nn.Module).items():
        if inspect.isfunction(method) and method.__doc__ and (name == "__init__" or not name.startswith("_")):
            assert inspect.getdoc(method).splitlines()[0] not in ours, name
