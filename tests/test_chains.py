"""The native recursions against dense algebra and brute force."""

import itertools

import numpy as np
import scipy.stats

from pydsse.physics.chains import DeviceChain, filter_latent, smooth_discrete, walk_tree

NEVER = 1e-300


def conditioned(covariance, seen, values, noise):
    gain = np.linalg.solve(covariance[np.ix_(seen, seen)] + np.diag(noise), covariance[seen]).T
    return gain @ values, covariance - gain @ covariance[seen]


def log_density(covariance, values, noise):
    return scipy.stats.multivariate_normal(cov=covariance + np.diag(noise)).logpdf(values)


def test_the_latent_filter_gives_the_last_belief_and_the_likelihood():
    values, noise, lags = (
        np.array([0.3, 1.1, 0.7, -0.2]),
        np.array([0.5, 0.1, 2, 0.3]),
        np.subtract.outer(range(4), range(4)),
    )
    differences = []
    for keep in (0.9, 0.2):
        covariance = keep ** np.abs(lags)
        found = filter_latent(
            np.full((4, 1), keep), 1 / noise[:, None, None], (values / noise)[:, None], NEVER
        )
        mean, left = conditioned(covariance, np.arange(4), values, noise)
        np.testing.assert_allclose([found.belief[0][0], found.belief[1][0, 0]], [mean[-1], left[-1, -1]])
        differences.append(found.log_likelihood - log_density(covariance, values, noise))
    np.testing.assert_allclose(*differences)


def test_a_jump_forgets_the_past():
    values = np.array([1.0, 1, 1, -1])[:, None]
    found = filter_latent(np.full((4, 1), 0.9999), np.full((4, 1, 1), 1e3), 1e3 * values, 1e-4)
    assert found.precision[2] > 100 and found.precision[3] == 1
    np.testing.assert_allclose(found.belief[0], -1, atol=0.01)


def test_a_device_given_its_other_steps(variant):
    random, hours = np.random.default_rng(0), np.array([np.inf, 0.5, 0.5, 2, 0.5])
    own, white, memory = np.tile([2.0, 0.9, 1], (11, 1)), np.linspace(0.05, 0.8, 11), np.linspace(0.5, 9, 11)
    values, weight = random.standard_normal((5, 2, 11)), 5.0 * (random.random((5, 2, 11)) < 0.7)
    evidence = np.concatenate([weight, weight * values], axis=1)
    chain = DeviceChain(own, white, memory, NEVER)
    others, _ = chain.given_the_others(hours, evidence, chain.stationary(), True, 5)
    plain = DeviceChain(own, np.ones(11), memory, NEVER)
    gained = chain.log_likelihood(hours, evidence) - plain.log_likelihood(hours, evidence)
    time = np.append(0, hours[1:].cumsum())
    for device in (0, 5, 10):
        in_time = (1 - white[device]) * np.exp(-np.abs(time - time[:, None]) / memory[device]) + white[
            device
        ] * np.eye(5)
        covariance, flat = np.kron(in_time, [[2, 0.9], [0.9, 1]]), values[..., device].ravel()
        present = np.flatnonzero(weight[..., device])
        for step in range(5):
            seen = present[present // 2 != step]
            mean, left = conditioned(covariance, seen, flat[seen], np.full(len(seen), 0.2))
            p, q = 2 * step, 2 * step + 1
            np.testing.assert_allclose(
                others[step, :, device], [mean[p], mean[q], left[p, p], left[p, q], left[q, q]], atol=1e-9
            )
        with_memory, without = (
            log_density(each[np.ix_(present, present)], flat[present], np.full(len(present), 0.2))
            for each in (covariance, np.kron(np.eye(5), [[2, 0.9], [0.9, 1]]))
        )
        np.testing.assert_allclose(gained[device], with_memory - without, atol=1e-8)


def test_a_discrete_chain_equals_the_sum_over_all_paths():
    random, steps, states = np.random.default_rng(0), 4, 3
    likelihood, moves, renewal = (
        random.random((steps, states)),
        random.random((3, steps, states)),
        random.random(steps) / 2,
    )
    usual, start = random.dirichlet(np.ones(states), 2)
    marginal = np.zeros((steps, states))
    for path in itertools.product(range(states), repeat=steps + 1):
        weight = start[path[0]]
        for step, (old, new) in enumerate(itertools.pairwise(path)):
            move = moves[0 if new == old else 1 if new > old else 2, step, new]
            weight *= ((1 - renewal[step]) * move + renewal[step] * usual[new]) * likelihood[step, new]
        marginal[range(steps), path[1:]] += weight
    earlier, later, log_likelihood = smooth_discrete(likelihood, renewal, usual, start, moves)
    belief = earlier * likelihood * later
    np.testing.assert_allclose(belief / belief.sum(axis=1, keepdims=True), marginal / marginal[0].sum())
    np.testing.assert_allclose(log_likelihood, np.log(marginal[0].sum()))


def test_a_walk_down_a_tree():
    parent, variance = np.array([-1, 0, 1, 1, 0, 4]), np.array([0.1, 1, 2, 0.5, 3, 0.2])
    path = np.eye(6)
    for node in range(1, 6):
        path[node] += path[parent[node]]
    seen, values, noise = np.array([2, 3, 5]), np.array([1.0, -2, 0.5]), np.array([0.3, 1, 0.1])
    mean, left = conditioned(path * variance @ path.T, seen, values, noise)
    found = walk_tree(parent, variance, np.bincount(seen, 1 / noise, 6), np.bincount(seen, values / noise, 6))
    np.testing.assert_allclose([found.mean, found.variance], [mean, left.diagonal()])
    to_increments = np.linalg.inv(path)
    np.testing.assert_allclose(
        found.increment_square,
        (to_increments @ mean) ** 2 + (to_increments @ left @ to_increments.T).diagonal(),
    )
