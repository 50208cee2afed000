"""Life among torch's other parts."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastsde
from fastsde import GSDE, LSDE, NeuralSDE
from fastsde.backends import operators
from fastsde.cache import CACHE
from fastsde.solver.fused import Fused
from fastsde.solver.sdeint import arguments as sdeint_arguments
from fastsde.solver.sdeint import check
from tests.sdes import Custom, initial_state
from tests.support import assert_matches, assert_same_solve, model_with_path, values_and_gradients

SOLVE = {"ts": [0.0, 0.5, 1.0], "method": "euler", "dt": 0.125}


@pytest.fixture(params=["built-in", "captured"])
def sde_and_y0(request):
    if request.param == "built-in":
        return model_with_path(GSDE, dtype=torch.float32)[:2]
    return Custom(lambda s, t, y: s.layer(y).tanh() * t).float(), initial_state(dtype=torch.float32)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


def test_opcheck(memory):
    sde, y0, _, times = model_with_path(GSDE)
    problem = check(sdeint_arguments(sde, y0, times, method="euler", dt=0.2))
    fused = Fused(problem, y0.shape[1], "cpu")
    (piece,) = fused.prepare(problem.equation.known, problem.grid, True)
    step, _, grid = piece
    arrays = [a.detach().requires_grad_(a.requires_grad) for a in fused.arrays(piece)]
    request = operators.make_request("cpu", step.program, [y0], arrays, grid.steps)
    schedule = grid.schedule(torch.tensor([1]), y0.dtype)
    arguments = operators.arguments(request, [y0], arrays, schedule)
    torch.library.opcheck(torch.ops.fastsde.solve.default, arguments)

    with torch.no_grad():
        trajectory, kept, final = torch.ops.fastsde.solve(*arguments)
    backward = (
        arguments[0],
        [final],
        [array.detach() for array in arrays],
        *arguments[3:],
        trajectory,
        kept,
    )
    torch.library.opcheck(torch.ops.fastsde.solve_backward.default, backward)


@pytest.mark.parametrize(
    ("kind", "options", "compiler"),
    [
        (GSDE, {}, "inductor"),
        (LSDE, {"frequencies": 2}, "aot_eager"),
        (NeuralSDE, {"diffusion": "constant"}, "eager"),
    ],
)
def test_a_built_in_model_compiles_whole(kind, options, compiler):
    sde, _, coeffs, times = model_with_path(kind, dtype=torch.float32, **options)
    compiled = torch.compile(sde, fullgraph=True, backend=compiler)
    assert not torch.equal(compiled(coeffs, times), compiled(coeffs, times))
    assert_same_solve(
        lambda: compiled(coeffs, times, seed=1),
        lambda: sde(coeffs, times, seed=1),
        [coeffs, *sde.parameters()],
    )
    with pytest.raises((RuntimeError, ValueError), match="increasing"):
        compiled(coeffs, times.flip(0))


def test_a_compiled_model_takes_other_shapes_and_inference(memory):
    sde = GSDE(3, 6).double()
    compiled = torch.compile(sde, fullgraph=True, backend="aot_eager")
    for batch, points in ((5, 6), (40, 6), (7, 9)):
        _, _, coeffs, times = model_with_path(GSDE, batch, points=points)
        solves = (lambda m=m, c=coeffs, t=times: m(c, t, seed=1) for m in (compiled, sde))
        assert_same_solve(*solves, sde.parameters())
    with torch.no_grad():
        assert_matches(compiled(coeffs, times, seed=1), sde(coeffs, times, seed=1))


@pytest.mark.filterwarnings("ignore::fastsde.FallbackWarning")
def test_a_compiled_model_obeys_its_hooks():
    sde, _, coeffs, times = model_with_path(GSDE)
    sde.drift_layers[1].register_forward_hook(lambda module, x, out: 3 * out)
    assert_matches(
        torch.compile(sde, backend="aot_eager")(coeffs, times, seed=1), sde(coeffs, times, seed=1)
    )


def test_compiling_code_that_calls_sdeint(sde_and_y0):
    sde, y0 = sde_and_y0

    def function(y, seed=None):
        return fastsde.sdeint(sde, y.sin(), seed=seed, **SOLVE).tanh()

    compiled = torch.compile(function, backend="aot_eager")
    assert_same_solve(lambda: compiled(y0, 1), lambda: function(y0, 1), [y0, *sde.parameters()])
    assert not torch.equal(compiled(y0), compiled(y0))


def test_under_autocast_the_solve_stays_in_float32(sde_and_y0):
    sde, y0 = sde_and_y0
    y0 = y0.detach().bfloat16().requires_grad_()
    expected = values_and_gradients(
        fastsde.sdeint(sde, y0.float(), seed=1, **SOLVE), [y0, *sde.parameters()]
    )
    with torch.autocast("cpu"):
        ys = fastsde.sdeint(sde, y0, seed=1, **SOLVE)
    assert all(map(torch.equal, values_and_gradients(ys, [y0, *sde.parameters()]), expected))


def test_a_models_forward_under_autocast():
    sde, _, coeffs, times = model_with_path(GSDE, dtype=torch.float32)
    with torch.autocast("cpu"):
        z = sde(coeffs.bfloat16(), times, seed=1)
    assert_matches(z, sde(coeffs, times, seed=1), tolerance=0.02)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_is_solved_in_float32(sde_and_y0, half):
    sde, y0 = sde_and_y0
    sde, y0 = sde.to(half), y0.detach().to(half).requires_grad_()
    ys = fastsde.sdeint(sde, y0, seed=1, **SOLVE)
    gradients = torch.autograd.grad(ys.sum(), [y0, *sde.parameters()], materialize_grads=True)
    assert all(gradient.dtype == half and gradient.isfinite().all() for gradient in gradients)
    assert torch.equal(ys, fastsde.sdeint(sde.float(), y0.float(), seed=1, **SOLVE).to(half))


@pytest.mark.parametrize("method", ["euler", "milstein"])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_inference_mode(sde_and_y0, method, backend):
    sde, y0 = sde_and_y0
    options = {**SOLVE, "method": method, "seed": 1}
    expected = fastsde.sdeint(sde, y0, **options)
    if backend == "torch":
        next(sde.children()).register_forward_hook(lambda *args, seen=[]: seen.append(1))
    with torch.inference_mode():
        assert_matches(fastsde.sdeint(sde, y0.clone(), backend=backend, **options), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_draws_the_same_noise(sde_and_y0, reentrant, memory):
    sde, y0 = sde_and_y0
    # As for an SDE that is new to this process, which capture probes more often.
    CACHE.clear()
    results = []
    for wrap in (lambda f, y: checkpoint(f, y, use_reentrant=reentrant), lambda f, y: f(y)):
        torch.manual_seed(1)
        sde.zero_grad()
        wrap(lambda y: fastsde.sdeint(sde, y, **SOLVE).square(), y0).sum().backward()
        results.append(
            [parameter.grad for parameter in sde.parameters() if parameter.grad is not None]
        )
    assert results[0]
    assert all(torch.equal(a, b) for a, b in zip(*results, strict=True))


def test_retain_graph(sde_and_y0, memory):
    sde, y0 = sde_and_y0
    loss = fastsde.sdeint(sde, y0, **SOLVE).square().sum()
    assert torch.equal(
        *torch.autograd.grad(loss, y0, retain_graph=True), *torch.autograd.grad(loss, y0)
    )
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_any_one_parameter_may_be_the_only_one_not_frozen(memory):
    sde, _, coeffs, times = model_with_path(GSDE)
    _, *expected = values_and_gradients(sde(coeffs, times, seed=1), list(sde.parameters()))
    for parameter, gradient in zip(sde.parameters(), expected, strict=True):
        sde.requires_grad_(False)
        parameter.requires_grad_()
        assert_matches(
            values_and_gradients(sde(coeffs.detach(), times, seed=1), [parameter])[1], gradient
        )
    assert not sde.requires_grad_(False)(coeffs.detach(), times).requires_grad


def saved_and_loaded(sde):
    file = io.BytesIO()
    torch.save(sde, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda sde: pickle.loads(pickle.dumps(sde)), saved_and_loaded]
)
def test_copying_after_a_solve(duplicate):
    sde, y0, coeffs, times = model_with_path(GSDE)
    sde.set_X(2 * coeffs, times)
    sde(coeffs, times).sum().backward()
    expected = fastsde.sdeint(sde, y0, seed=1, **SOLVE)
    assert torch.equal(fastsde.sdeint(duplicate(sde), y0, seed=1, **SOLVE), expected)


@pytest.mark.parametrize("which", ["weight", "first weight", "coeffs", "y0"])
def test_changing_a_saved_tensor_before_backward_is_an_error(which, memory):
    sde, y0, coeffs, _ = model_with_path(GSDE)
    ys = fastsde.sdeint(sde, y0, **SOLVE)
    tensors = {"weight": sde.drift_layers[1].weight, "first weight": sde.drift_layers[0].weight}
    with torch.no_grad():
        {**tensors, "coeffs": coeffs, "y0": y0}[which].mul_(2)
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        ys.sum().backward()


def test_the_result_may_be_changed_in_place(sde_and_y0):
    sde, y0 = sde_and_y0
    assert_same_solve(
        lambda: fastsde.sdeint(sde, y0, seed=1, **SOLVE).mul_(2),
        lambda: 2 * fastsde.sdeint(sde, y0, seed=1, **SOLVE),
        [y0],
    )


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_takes_any_batch_and_can_be_trained(strict):
    sde, _, coeffs, times = model_with_path(GSDE)
    shapes = {"coeffs": {0: torch.export.Dim("batch", max=4096)}, "times": None, "seed": None}
    exported = torch.export.export(
        sde, (coeffs.detach(), times), {"seed": 1}, dynamic_shapes=shapes, strict=strict
    )
    torch.export.save(exported, file := io.BytesIO())
    module = torch.export.load(file).module()
    for batch in (3, 70):
        coeffs = model_with_path(GSDE, batch)[2]
        assert_same_solve(
            *(lambda m=m, c=coeffs: m(c, times, seed=1) for m in (module, sde)), [coeffs]
        )
    with torch.inference_mode():
        assert_matches(module(coeffs, times, seed=1), sde(coeffs, times, seed=1))


def test_a_compiled_training_step_never_compiles_the_solver(sde_and_y0):
    sde, y0 = sde_and_y0
    files = set()

    def note_files(graph, inputs):
        files.update(str(node.meta.get("stack_trace")) for node in graph.graph.nodes)
        return graph

    @torch.compile(backend=note_files)
    def step():
        fastsde.sdeint(sde, y0, **SOLVE).square().mean().backward()

    step(), step()
    with torch.compiler.set_stance("fail_on_recompile"):
        step(), step()
    assert files
    assert not any("backends" in file for file in files)


def test_a_vectorised_jacobian(sde_and_y0):
    sde, y0 = sde_and_y0

    def jacobian(vectorize):
        return torch.autograd.functional.jacobian(
            lambda y: fastsde.sdeint(sde, y, seed=1, **SOLVE)[-1], y0, vectorize=vectorize
        )

    assert_matches(jacobian(True), jacobian(False))
