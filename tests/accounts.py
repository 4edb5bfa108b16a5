"""Tables of accounts and transfers, in which 2% of the accounts are fraudulent."""

import numpy as np
import pandas as pd


def bank(seed, count=2500):
    """Fraud shows weakly in an account's own columns, and more in those of its partners, who are often mules."""
    random = np.random.default_rng([seed, 1])
    fraud, mule = np.arange(count) < count // 50, np.arange(count) >= count - count // 20
    names = np.array([f"b{seed}-{number:05}" for number in random.permutation(count)])
    accounts = pd.DataFrame(
        {
            "account": names,
            "balance": (5000 + 1000 * (random.normal(size=count) - 1.2 * fraud)).round(2),
            "plan": np.where(mule, "prepaid", random.choice(["basic", "gold", "family"], count)),
            "opened": (np.datetime64("2020-01-01") + random.integers(1000, size=count)).astype(str),
            "is_fraud": np.where(fraud, "yes", "no"),
        }
    )
    sources = np.arange(count).repeat(3)
    targets = random.integers(count, size=len(sources))
    to_mules = fraud[sources] & (random.random(len(sources)) < 0.85)
    targets[to_mules] = random.choice(np.flatnonzero(mule), to_mules.sum())
    transfers = pd.DataFrame({"from": names[sources], "to": names[targets]})
    return accounts.sample(frac=1, random_state=seed, ignore_index=True), transfers


def laundering(seed, count=5000, strength=1.0):
    """4% of the accounts send many small sums, collect from many, or send large sums. Their own columns are noise."""
    random = np.random.default_rng([seed, 2])
    pattern = np.where(np.arange(count) < count // 25, np.arange(count) % 3, -1)
    splits, collects, is_large = (strength * (pattern == i) for i in range(3))
    activity, size = random.lognormal(0, 0.4, count), random.normal(4, 0.5, count) + 2 * is_large - splits
    sources, appeal = np.arange(count).repeat(random.poisson(5 * activity * 3**splits)), activity * 4**collects
    targets = random.choice(count, len(sources), p=appeal / appeal.sum())
    amounts = random.lognormal(size[sources], 0.8).round(2)
    accounts = {
        "account": range(count),
        "age": random.integers(18, 90, count),
        "balance": random.lognormal(7, 1, count),
    }
    transfers = pd.DataFrame({"from": sources, "to": targets, "amount": amounts})
    return pd.DataFrame(accounts | {"is_fraud": (pattern >= 0).astype(int)}), transfers
