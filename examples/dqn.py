"""Deep Q-learning with a recurrent actor and a target network, in a loop over `jt.Step`.

The task is a T-maze. A cue at the start says which arm holds the reward, and by the junction it is
out of sight, so a policy with no memory wins half of its episodes at most.

One network plays three parts. `online` is trained. `target` is a deep copy that trails it. `actor`
is a shallow copy: it shares `online`'s parameters, but carries a recurrent state of its own.

    python examples/dqn.py
"""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxtrain as jt

FORWARD, LEFT, RIGHT = ACTIONS = range(3)
JUNCTION = 4  # Steps from the start.
TIME_LIMIT = 8
DISCOUNT = 0.9
ROUNDS = 50

Episodes = dict[str, np.ndarray]  # Each array has shape (episodes, time, ...).


def play(actor: jt.Model, rng: np.random.Generator, *, mazes: int, epsilon: float) -> Episodes:
    """Play one episode in each of several mazes at once, acting at random with chance `epsilon`."""
    goal = rng.choice([LEFT, RIGHT], mazes)
    position, alive = np.zeros(mazes, int), np.ones(mazes, bool)
    actor.reset_internal_states()
    steps = []
    for _ in range(TIME_LIMIT):
        at_start, at_junction = position == 0, position == JUNCTION
        cues = [at_start & (goal == LEFT), at_start & (goal == RIGHT)]
        observation = np.stack([*cues, at_junction], axis=-1).astype(np.float32)

        greedy = actor(observation[:, None])[:, 0].argmax(axis=-1)  # One time step on.
        action = np.where(rng.random(mazes) < epsilon, rng.choice(ACTIONS, mazes), greedy)
        done = at_junction & (action != FORWARD)
        reward = (alive & done) * np.where(action == goal, 1.0, -1.0)
        steps.append(
            {"seen": observation, "action": action, "reward": reward, "done": done, "alive": alive}
        )

        position = np.minimum(position + (action == FORWARD), JUNCTION)
        alive = alive & ~done
    return {name: np.stack([step[name] for step in steps], axis=1) for name in steps[0]}


def win_rate(actor: jt.Model, rng: np.random.Generator) -> float:
    episodes = play(actor, rng, mazes=1000, epsilon=0.0)
    return np.mean(episodes["reward"].sum(axis=1) > 0)


def main(seed: int = 0) -> None:
    rng, rngs = np.random.default_rng(seed), nnx.Rngs(seed)
    memory = jt.layers.GRU(3, 32, stateful=True, rngs=rngs)
    online = jt.Model("online", nnx.Sequential(memory, nnx.Linear(32, len(ACTIONS), rngs=rngs)))
    target, actor = online.deepcopy("target"), online.shallowcopy()

    def td_error(net: nnx.Module, batch: Episodes) -> jt.Loss:
        # In a step, each network starts from an empty memory, and reads whole episodes.
        q = (net(batch["seen"]) * jax.nn.one_hot(batch["action"], len(ACTIONS))).sum(axis=-1)
        value = target(batch["seen"]).max(axis=-1)
        next_value = jnp.pad(value[:, 1:], [(0, 0), (0, 1)])  # Nothing follows the time limit.
        wanted = batch["reward"] + DISCOUNT * ~batch["done"] * next_value
        return jt.Loss(optax.huber_loss(q, wanted), weights=batch["alive"])

    step = jt.Step(online, td_error, optax.adam(3e-3), clip_norm=1.0)
    state = step.init(seed)
    replay = collections.deque(maxlen=20)
    untrained = win_rate(actor, rng)

    for round_ in range(1, ROUNDS + 1):
        epsilon = max(0.1, 1 - 2 * round_ / ROUNDS)
        replay.append(play(actor, rng, mazes=64, epsilon=epsilon))
        for index in rng.integers(len(replay), size=20):
            state, metrics = step(state, replay[index])
        step.write(state)  # `online` now holds the new parameters, and so does `actor`.
        target.sync_from(online)
        if round_ % 10 == 0:
            print(f"round {round_}: loss {metrics['loss']:.4f}, wins {win_rate(actor, rng):.0%}")

    print(f"Win rate: {win_rate(actor, rng):.0%} (untrained {untrained:.0%}, without memory 50%)")


if __name__ == "__main__":
    main()
