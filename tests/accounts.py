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
