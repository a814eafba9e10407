"""current_residual and current_loss against plain torch."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.autograd import gradcheck, gradgradcheck

import pydsse
from pydsse import Admittance, current_loss, current_residual
from pydsse.bench.timing import using_threads
from pydsse.physics.fused_loss import loss_op
from pydsse.physics.product import outer_op, product_op

DTYPES = [torch.complex64, torch.complex128]


def problem(batch, nodes=7, dtype=torch.complex128, device="cpu", seed=0, density=0.4):
    """Y with learnable values, v and i."""
    random = np.random.default_rng(seed)

    def draw(*shape):
        return random.normal(size=shape) + 1j * random.normal(size=shape)

    y = Admittance(scipy.sparse.csr_matrix(draw(nodes, nodes) * (random.random((nodes, nodes)) < density)))
    y = y.to(device, dtype)
    y.values.requires_grad_()
    return y, *(torch.tensor(draw(*batch, nodes)).to(device, dtype).requires_grad_() for _ in "vi")


def plain_residual(y, v, i):
    index = (torch.tensor(each, dtype=torch.int64, device=v.device) for each in (y.rows, y.columns))
    return v @ v.new_zeros(y.shape).index_put(tuple(index), y.values).T - i


def plain_loss(y, v, i, weight=1.0):
    return weight * plain_residual(y, v, i).abs().mean()


def assert_agree(ours, plain, leaves):
    """In value, and in gradient under a random pull."""
    tolerance = 2e-4 if leaves[0].dtype == torch.complex64 else 1e-11
    pull = torch.randn(plain.shape, dtype=plain.dtype, generator=torch.Generator().manual_seed(0)).to(
        plain.device
    )
    found, expected = ((result, *torch.autograd.grad(result, leaves, pull)) for result in (ours, plain))
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(
            a, b, rtol=tolerance, atol=tolerance * b.abs().max().item() if b.numel() else 0
        )


def check_both(y, v, i, leaves):
    assert_agree(current_residual(y, v, i), plain_residual(y, v, i), leaves)
    assert_agree(current_loss(y, v, i, weight=0.3), plain_loss(y, v, i, 0.3), leaves)


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_matrices_and_batches(variant, dtype):
    for seed in range(24):
        random = np.random.default_rng(seed)
        batch = [(), (1,), (int(random.integers(2, 80)),), (3, 1, 11)][seed % 4]
        y, v, i = problem(
            batch, int(random.integers(1, 40)), dtype, variant, seed, random.choice([0, 0.1, 0.5, 1])
        )
        check_both(y, v, i, (v, i, y.values))
        y = y.with_values(y.values.detach())  # the fused gradients serve only when Y is fixed
        check_both(y, v, i, (v, i))
        check_both(y, v, i.detach(), (v,))
        check_both(y, v.detach(), i, (i,))


VIEWS = {
    "strided": lambda x: x[::2, 1::2],
    "transposed": lambda x: x.T[:7, :7],
    "offset": lambda x: x.ravel()[3:38].view(5, 7),
    "expanded": lambda x: x[:1, :7].expand(9, 7),
    "conjugated": lambda x: x.view(-1, 7).conj(),
    "negated": lambda x: torch._neg_view(x.view(-1, 7)),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_views(device, dtype, view):
    (y, _, _), (_, v, i) = problem((), 7, dtype, device), problem((14,), 14, dtype, device)
    check_both(y.with_values(y.values.detach()), VIEWS[view](v), VIEWS[view](i), (v, i))
    check_both(y.with_values(y.values.conj()), VIEWS[view](v), VIEWS[view](i), (v, i, y.values))


@pytest.mark.parametrize("batch", [(0,), (3, 0)])
def test_an_empty_batch(device, batch):
    y, v, i = problem(batch, device=device)
    assert current_residual(y, v, i).shape == v.shape
    (loss := current_loss(y, v, i)).backward()
    assert (loss.item(), v.grad.shape, y.values.grad.abs().sum()) == (0, v.shape, 0)


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_zero_residual_has_a_zero_gradient(variant, dtype, learned):
    y = Admittance(2 * scipy.sparse.identity(7))
    y.values.requires_grad_(learned)
    v = problem((40,), 7, dtype, variant)[1]
    i = (2 * v).detach().requires_grad_()
    (loss := current_loss(y, v, i)).backward()
    assert loss == 0
    assert not any(leaf.grad.any() for leaf in (v, i, y.values)[: 2 + learned])


def test_a_nan_spoils_the_loss_but_no_other_snapshot(variant):
    y, v, i = (
        each.detach() if torch.is_tensor(each) else each for each in problem((40,), device=variant, density=1)
    )
    v[5, 2] = torch.nan
    assert current_loss(y, v, i).isnan()
    assert current_residual(y, v, i).isnan().any(-1).nonzero().tolist() == [[5]]


def test_backward_twice_and_a_learned_weight(device):
    y, v, i = problem((5,), device=device)
    y = y.with_values(y.values.detach())
    loss = 3 * current_loss(y, v, i)
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(v.grad, torch.autograd.grad(plain_loss(y, v, i, 6), v)[0])
    weight = torch.tensor(0.5, dtype=torch.float64, device=device, requires_grad=True)
    assert_agree(current_loss(y, v, i, weight), plain_loss(y, v, i, weight), (v, weight))


@pytest.mark.parametrize("operator", [current_residual, current_loss])
def test_gradcheck_to_second_order(device, operator):
    y, v, i = problem((2,), 4, device=device)
    fixed = y.with_values(y.values.detach())
    for check in (gradcheck, gradgradcheck):
        assert check(
            lambda values, v, i: operator(y.with_values(values), v, i), (y.values, v, i), nondet_tol=1e-12
        )
        assert check(lambda v, i: operator(fixed, v, i), (v, i))


def test_opcheck(device):
    y, v, i = problem((3,), device=device)
    handle = y.pattern.handle
    for operator, arguments in (
        (product_op, (y.values, v, i, None, handle, False)),
        (product_op, (y.values, v, None, None, handle, True)),
        (outer_op, (v, i, handle)),
        (loss_op, (y.values, v, i, None, handle, 0.5, True, True)),
        (loss_op, (y.values.detach(), v, i.detach(), None, handle, 0.5, True, False)),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("backend", "learned"), [("aot_eager", False), ("aot_eager", True), ("inductor", False)]
)
@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
def test_compile(device, backend, learned):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend=backend)
    def both(y, v, i):
        return current_loss(y, v, i, weight=0.3), current_residual(y, v, i)

    for seed, batch in enumerate((5,) if backend == "inductor" else (5, 9, 12)):  # another Y each time
        y, v, i = problem((batch,), device=device, seed=seed)
        leaves = (v, i, y.values.requires_grad_(learned))[: 2 + learned]
        assert_agree(both(y, v, i)[0], plain_loss(y, v, i, 0.3), leaves)
        assert_agree(both(y, v, i)[1], plain_residual(y, v, i), leaves)


def dense_at(feeder, state):
    m = feeder.network

    def weight(at):
        at = at[m.term_control]
        return np.where(m.term_order > 0, at >= m.term_order, np.maximum(at, 0.1) ** m.term_order)

    matrix = feeder.admittance.toarray()
    np.add.at(matrix, (m.term_row, m.term_column), (weight(state) - weight(feeder.state)) * m.term_value)
    return matrix


def test_each_snapshot_uses_the_y_of_its_state(variant):
    feeder, random = pydsse.load_feeder("ieee13"), np.random.default_rng(0)
    is_tap, shape = np.char.startswith(feeder.controls, "tap"), (35, len(feeder.controls))
    states = np.where(is_tap, random.uniform(0.9, 1.1, shape), random.integers(0, 2, shape))
    matrices = torch.tensor(np.array([dense_at(feeder, state) for state in states]), device=variant)
    y, (_, v, i) = Admittance(feeder), problem((35,), len(feeder.nodes), device=variant)

    def plain(matrices):
        return (matrices @ v[..., None])[..., 0] - i

    assert_agree(current_residual(y, v, i, state=states), plain(matrices), (v, i))
    assert_agree(current_residual(y, v, i, state=states[3]), plain(matrices[3]), (v, i))
    assert_agree(current_residual(y, v, i, state=states[::-1]), plain(matrices.flip(0)), (v, i))
    ours, expected = current_loss(y, v, i, state=torch.tensor(states)), plain(matrices).abs().mean()
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, v)[0] for loss in (ours, expected)))


def test_a_state_broadcasts_over_the_batch():
    feeder = pydsse.load_feeder("ieee13")
    y, (_, v, i) = Admittance(feeder), problem((2, 3), len(feeder.nodes))
    states = feeder.state * np.array([1, 0.95])[:, None, None]
    assert current_loss(y, v, i, state=states) == current_loss(y, v, i, state=states.repeat(3, axis=1))


def test_results_do_not_depend_on_the_thread_count():
    y, v, i = problem((3001,), 30)
    fixed, results = y.with_values(y.values.detach()), []
    for threads in (1, 2, 5):
        with using_threads(threads):
            loss = current_loss(fixed, v, i)
            results.append((current_residual(y, v, i), *torch.autograd.grad(loss, (v, i))))
            check_both(y, v, i, (v, i, y.values))
    assert all(torch.equal(a, b) for other in results[1:] for a, b in zip(results[0], other, strict=True))


def test_python_threads_share_an_admittance():
    y, v, i = problem((200,), 30)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda k: current_loss(y, k * v, i), range(40)))
    assert found == [current_loss(y, k * v, i) for k in range(40)]


def test_a_graph_outlives_its_admittance_and_a_copy_its_original():
    y, v, i = problem((3,))
    expected = torch.autograd.grad(plain_loss(y, v, i), v)[0]
    losses, copied = [current_loss(y, v, i), current_residual(y, v, i).abs().mean()], copy.deepcopy(y)
    del y
    gc.collect()
    for loss in (*losses, current_loss(copied, v, i)):
        torch.testing.assert_close(torch.autograd.grad(loss, v)[0], expected)


@pytest.mark.parametrize("operator", [current_residual, current_loss])
def test_wrong_operands(operator):
    y, v, i = problem((3,))
    controlled, (_, long, _) = Admittance(pydsse.load_feeder("ieee13")), problem((3,), 41)
    ones = torch.ones(3, controlled.pattern.controls)
    for arguments, state, message in (
        ((scipy.sparse.identity(7), v, i), None, "y must be a pydsse.Admittance"),
        ((y, v.detach().numpy(), i), None, "v must be a torch tensor"),
        ((y, v, None), None, "i must be a torch tensor"),
        ((y, v.real, i), None, "complex64 or complex128"),
        ((y, v.detach().to_sparse(), i), None, "dense"),
        ((y, v[:, :6], i[:, :6]), None, "7 nodes"),
        ((y, v[0, 0], i[0, 0]), None, "7 nodes"),
        ((y, v, i[:2]), None, r"i must have shape \(3, 7\)"),
        ((y, v, i.to(torch.complex64)), None, "complex128"),
        ((y, v, i.to("meta")), None, "i is on device meta"),
        ((y, v.to("meta"), i.to("meta")), None, "cpu and cuda"),
        ((y.with_values(y.values[1:]), v, i), None, "values must have shape"),
        ((y.with_values(np.ones(3)), v, i), None, "values must be a torch tensor"),
        ((y, v, i), [1.0], "no controls"),
        ((controlled, long, long), ones[:, 1:], "state"),
        ((controlled, long, long), ones[:2], "state"),
        ((controlled, long, long), ones * 1j, "state must hold real numbers"),
        ((controlled, long, long), "closed", "state must hold real numbers"),
        ((controlled, long, long), ones.clone().requires_grad_(), "no gradient for state"),
    ):
        with pytest.raises(pydsse.InputError, match=message):
            operator(*arguments, state=state)
