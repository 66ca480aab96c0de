"""A program that one process saves runs in another, which has only called `diffqr.register`."""

import json
import pickle

import numpy as np
import pytest

import diffqr
from tests.support.processes import run_python
from tests.support.references import assert_close, gaussian, lapack_qr

A = gaussian((16, 4, 3), "float32")


def factor(x):
    return diffqr.qr(x).R


def check_in_a_new_process(body, backend, folder):
    """`body` defines `run`, which loads the program and applies it to `a`."""
    np.save(folder / "a.npy", A)
    script = f"""
import json, pathlib, pickle, sys, numpy as np, diffqr
folder = pathlib.Path(sys.argv[1])
a = np.load(folder / "a.npy")
{body}
diffqr.register({backend!r})
diffqr.register({backend!r})
print(json.dumps([run().tolist(), diffqr.core.run_count()]))
"""
    r, runs = json.loads(run_python(script, folder, DIFFQR_CORE="auto"))
    assert_close(np.array(r, "float32"), lapack_qr(A)[1])
    assert runs == 1


@pytest.mark.libraries("jax", "jax-cuda")
@pytest.mark.routes("core")
def test_a_serialized_jax_executable(lib, tmp_path):
    from jax.experimental.serialize_executable import serialize

    with diffqr.use_core("auto"):
        compiled = lib.jax.jit(factor).lower(lib.asarray(A)).compile()
    (tmp_path / "program").write_bytes(pickle.dumps(serialize(compiled)))
    body = f"""
import jax
from jax.experimental.serialize_executable import deserialize_and_load
device = jax.devices({lib.platform!r})[0]  # the backend may have started already
def run():
    stored = pickle.loads((folder / "program").read_bytes())
    program = deserialize_and_load(*stored, backend=device.client, execution_devices=[device])
    return program(jax.device_put(a, device))
"""
    check_in_a_new_process(body, "jax", tmp_path)


@pytest.mark.libraries("jax", "jax-cuda")
@pytest.mark.routes("core")
def test_a_jax_program_exported_with_the_core_for_any_batch(lib, tmp_path):
    pytest.importorskip("flatbuffers")
    export = lib.jax.export
    allowed = [export.DisabledSafetyCheck.custom_call("diffqr_core")]
    x = lib.jax.ShapeDtypeStruct(export.symbolic_shape("b, 4, 3"), "float32")
    program = export.export(lib.jax.jit(factor), platforms=[lib.platform], disabled_checks=allowed)
    (tmp_path / "program").write_bytes(program(x).serialize())
    body = f"""
import jax
def run():
    program = jax.export.deserialize(bytearray((folder / "program").read_bytes()))
    return program.call(jax.device_put(a, jax.devices({lib.platform!r})[0]))
"""
    check_in_a_new_process(body, "jax", tmp_path)


@pytest.mark.libraries("torch", "torch-cuda")
@pytest.mark.routes("core")
def test_an_exported_torch_program(lib, tmp_path):
    class Model(lib.torch.nn.Module):
        def forward(self, x):
            return factor(x)

    x = lib.asarray(A)
    lib.torch.export.save(lib.torch.export.export(Model(), (x,)), tmp_path / "program.pt2")
    body = f"""
import torch
def run():
    program = torch.export.load(folder / "program.pt2").module()
    return program(torch.tensor(a, device={str(x.device)!r}))
"""
    check_in_a_new_process(body, "torch", tmp_path)


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="register: backend must be 'torch' or 'jax'"):
        diffqr.register("cupy")
