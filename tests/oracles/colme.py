"""Algorithm 9 of Asadi (2022) and the graph algorithms, agent by agent.

Each yields, step by step, the estimates and each agent's set of peers, and whom it has heard from.
"""

import math

import numpy as np


def beta(n, sigma, gamma):
    if n == 0:
        return math.inf
    return sigma * math.sqrt(2 / n * (1 + 1 / n) * math.log(math.sqrt(n + 1) / gamma))


def colme(
    samples,
    variant,
    sigma,
    delta,
    eta=0.0,
    true_means=None,
    *,
    window=math.inf,
    reply=None,
    beta=beta,
):
    """Samples may be vectors or NaN, sigma one for each agent, and true means one row a step."""
    size, events = samples.shape[1], 8 * samples[0].size
    x, n = np.zeros((size, *samples.shape[1:])), np.zeros((size, size))
    last, sigma = list(range(size)), np.broadcast_to(sigma, size)
    heard_at = np.zeros((size, size))

    def radius(a, peer):
        return beta(n[a, peer], sigma[peer], delta / events) if n[a, peer] else math.inf

    def gap(a, b):
        return np.max(abs(x[a, a] - x[a, b]))

    def class_of(a):
        if variant == "oracle":
            means = np.broadcast_to(true_means, samples.shape)[t]
            return {b for b in range(size) if abs(means[a] - means[b]) <= eta}
        return {b for b in range(size) if gap(a, b) - radius(a, a) - radius(a, b) <= eta}

    def weight(a, b):
        if n[a, b] == 0:
            return 0
        if variant not in ("soft", "aggressive"):
            return 1 if variant == "eta-colme" else n[a, b]
        lows = -radius(a, a), gap(a, b) - radius(a, b)
        highs = radius(a, a), gap(a, b) + radius(a, b)
        shared = max(0, min(highs) - max(lows))
        if variant == "aggressive" and shared <= min(radius(a, a), radius(a, b)):
            return 0
        return n[a, b] * shared / (max(highs) - min(lows))

    def estimate(a, peers):
        if n[a, a] == 0:
            return x[a, a] * np.nan
        return np.average([x[a, b] for b in peers], 0, [weight(a, b) for b in peers])

    for t in range(len(samples)):
        x[t - heard_at >= window], n[t - heard_at >= window] = 0, 0
        for a in range(size):
            own = [y for y in samples[max(0, t + 1 - window) : t + 1, a] if not np.isnan(y).any()]
            x[a, a], n[a, a] = np.mean(own, 0) if own else 0, len(own)
        for a in range(size):
            allowed = set(range(size)) if variant == "rr" else class_of(a)
            cycle = [(last[a] + i) % size for i in range(1, size + 1)]
            for b in [b for b in cycle if b in allowed and b != a][:1]:
                x[a, b], n[a, b] = reply(b, x[b, b], n[b, b]) if reply else (x[b, b], n[b, b])
                last[a], heard_at[a, b] = b, t
        classes = [class_of(a) for a in range(size)]
        yield [estimate(a, peers) for a, peers in enumerate(classes)], classes, n.T > 0


def on_graph(samples, variant, edges, sigma, delta, depth=4):
    size, gamma = samples.shape[1], delta / (8 * len(edges))
    near = [{b for edge in edges if a in edge for b in edge} - {a} for a in range(size)]
    before, y, k, messages = np.zeros(size), np.zeros(size), [0] * size, {}
    for t in range(1, len(samples) + 1):
        now, width = samples[:t].mean(0), beta(t, sigma, gamma) + beta(t - 1, sigma, gamma)
        cut = [
            {b for b in near[a] if max(abs(now[a] - before[b]), abs(now[b] - before[a])) > width}
            for a in range(size)
        ]
        near = [peers - lost for peers, lost in zip(near, cut, strict=True)]
        if variant == "b-colme":
            old, messages = messages, {}
            for a, b in [(i, j) for i in range(size) for j in near[i]]:
                messages[b, a, 1] = np.array([(t - 1) * before[b], t - 1])
                for h in range(2, depth + 1):
                    messages[b, a, h] = sum(
                        (old.get((c, b, h - 1), 0) for c in near[b] - {a}), np.zeros(2)
                    )
            totals = np.c_[t * now, np.full(size, t)]
            for (_, a, _), message in messages.items():
                totals[a] += message
            y = totals[:, 0] / totals[:, 1]
        else:
            k = [
                0 if cut[a] or t == 1 else 1 + min([k[a], *(1 + k[b] for b in near[a])])
                for a in range(size)
            ]
            mixing = np.zeros((size, size))
            for a in range(size):
                for b in near[a]:
                    mixing[a, b] = 1 / (1 + max(len(near[a]), len(near[b])))
                mixing[a, a] = 1 - mixing[a].sum()
            memory = np.array(k) / (np.array(k) + 1) * [bool(peers) for peers in near]
            y = (1 - memory) * now + memory * (mixing @ y)
        before = now
        yield y, [peers | {a} for a, peers in enumerate(near)], True
