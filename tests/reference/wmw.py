"""QUINT's alternating descent on f and g, on dense matrices and with numerical gradients."""

import numpy as np


def compute_loss(q, query, c, width, penalty, f, g):
    """Return the regularized WMW loss of the edit fgᵀ, where `q` is (I − cA)⁻¹ or its series."""
    source, positives, negatives = query
    r = q[:, source]
    visits = r + q @ f * c * (g @ r) / (1 - c * g @ q @ f)
    differences = visits[negatives] - visits[positives][:, None]
    regularizer = (f @ f) * (g @ g) + 0.01 * (f @ f + g @ g)
    return penalty * regularizer + np.sum(1 + np.tanh(differences / width / 2)) / 2


def fit_factors(transitions, q, query, c, width, penalty, f_mask=True, g_mask=True):
    """Return f and g after 20 rounds, each zero outside its mask."""
    constants, slack = (q, query, c, width, penalty), 0.9 * (1 - c) / c
    f, g = np.zeros(len(q)), 0.3 * np.eye(len(q))[query.source]
    f_step_size = g_step_size = 0.1
    for _ in range(20):
        min_f = -(transitions[:, g > 0] / g[g > 0]).min(1)

        def project_f(f, min_f=min_f, g=g):
            added, removed = np.maximum(f, 0), np.clip(f, min_f, 0)
            return removed + added / max(1, added.sum() / (slack / g.max() - removed.sum()))

        f, f_step_size, has_f_stalled = _take_step(
            lambda f, g=g: compute_loss(*constants, f, g),
            f,
            f_step_size,
            (f_mask & (f > min_f + 1e-12), f_mask),
            project_f,
        )
        max_g = (transitions[f < 0] / -f[f < 0, None]).min(0, initial=np.inf)
        max_g = np.minimum(max_g, slack / f.sum() if f.sum() > 0 else np.inf)
        g, g_step_size, has_g_stalled = _take_step(
            lambda g, f=f: compute_loss(*constants, f, g),
            g,
            g_step_size,
            (g_mask & (g > 0), g_mask & (g < max_g - 1e-12)),
            lambda g, max_g=max_g: np.clip(g, 0, max_g),
        )
        if has_f_stalled and has_g_stalled:
            break
    return f, g


def _take_step(compute_point_loss, point, step_size, masks, project):
    """Return the next point and step size, and whether the loss has stopped falling.

    `masks` are the entries that may decrease, and those that may increase.
    """
    loss = compute_point_loss(point)
    perturbations = 1e-30j * np.eye(len(point))  # Complex-step differentiation has no rounding.
    gradient = np.array([compute_point_loss(point + d).imag * 1e30 for d in perturbations])
    gradient *= np.where(gradient > 0, *masks)
    for backtrack_count in range(12 if gradient.any() else 0):
        trial_size = step_size / 3**backtrack_count
        trial = project(point - trial_size * gradient / np.abs(gradient).max())
        if (gain := loss - compute_point_loss(trial)) > 0:
            return trial, 2 * trial_size, gain < 1e-5 * loss
    return point, step_size, True
