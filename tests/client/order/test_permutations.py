import random

import numpy as np
import pytest

from loader_client.order.permutations import Order, permuted


def order(count, batch_size, rank=0, world_size=1, drop_last=False, seed=0, weights=None):
    return Order(count, None, True, weights, seed, batch_size, drop_last, rank, world_size)


@pytest.mark.parametrize("count", [1, 2, 1000, 16384, 16385, 32769, 100_003])
def test_an_epoch_is_a_well_mixed_permutation(count):
    shuffled = permuted(np.arange(count), count, 7)
    assert np.array_equal(np.sort(shuffled), np.arange(count))
    if count > 100:
        for other in (np.arange(count), np.roll(shuffled, 1), permuted(np.arange(count), count, 8)):
            assert abs(np.corrcoef(shuffled, other)[0, 1]) < 4 / np.sqrt(count)


def test_one_seeds_second_epoch_is_not_the_next_seeds_first():
    first, second = next(order(99, 99, seed=0).steps(1, 0)), next(order(99, 99, seed=1).steps(0, 0))
    assert not np.array_equal(first.indices, second.indices)


def test_ranks_share_what_is_left_exactly_once_in_equal_steps():
    rng = random.Random(0)
    for _ in range(300):
        count, size, world, drop = (
            rng.randint(1, 90),
            rng.randint(1, 9),
            rng.randint(1, 7),
            rng.random() < 0.3,
        )
        start = rng.choice([0, rng.randrange(count)])
        whole = next(order(count, count).steps(3, 0)).indices
        ranks = [
            list(order(count, size, rank, world, drop).steps(3, start)) for rank in range(world)
        ]
        assert len({tuple(len(step.indices) for step in steps) for steps in ranks}) == 1
        assert start or len(ranks[0]) == order(count, size, 0, world, drop).length(count)
        real = []
        for rank, steps in enumerate(ranks):
            for step in steps:
                assert ((step.positions - start) % world == rank).all() and step.last == (
                    step is steps[-1]
                )
                assert np.array_equal(step.indices, whole[step.positions % count])
                real += step.indices[~step.is_padding].tolist()
        stop = count - (count - start) % (size * world) if drop else count
        assert sorted(real) == sorted(whole[start:stop].tolist())


def test_weights_set_how_often_a_sample_is_drawn():
    weights = np.tile([0.0, 1, 3, 0], 2500)
    drawn = next(order(10_000, 10_000, weights=np.cumsum(weights)).steps(0, 0)).indices
    assert np.allclose(np.bincount(drawn % 4, minlength=4) / 10_000, [0, 0.25, 0.75, 0], atol=0.02)
    assert weights[drawn].all()
