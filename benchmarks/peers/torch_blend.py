"""The twin of `blend`, with its quantile head. `jaxtrain/zoo/_smoothers.py` explains the method.

Every fixed filter is made once, and kept on the device.
"""

import statistics
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import pad, relu
from torch_layers import Forecaster, Given, positive

_LEVELS = (0.025, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.975)
_MEMORIES = (1e-3, 0.5, 0.85), (1e-3, 0.7)


def keep(module: nn.Module, **arrays: Any) -> None:
    for name, array in arrays.items():
        values = torch.tensor(np.array(array))
        module.register_buffer(name, values.float() if values.is_floating_point() else values)


def nearness(leads: np.ndarray, longest: int) -> np.ndarray:
    """Share each lead between three anchors. (3, leads)."""
    return np.maximum(1 - abs(2 * np.log(leads) / np.log(longest) - np.arange(3)[:, None]), 0)


def ratio(totals: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    known = weights > 1e-34
    return totals / torch.where(known, weights, 1), known.float()


def soft_clip(x: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(1 + x.square() / 16)


class Cycles(nn.Module):
    """Averages the same step of earlier cycles."""

    def __init__(self, context: int, horizon: int, period: int, memories: tuple) -> None:
        super().__init__()
        self.period, self.margin, self.steps = period, -context % period, context + horizon
        count = (context + self.margin) // period
        latest = np.minimum(np.arange(count + -(-horizon // period)), count) - 1
        ages = latest[:, None] - np.arange(count)
        plain, robust, spread = (
            ((np.power.outer(each, abs(ages)) + 1e-30) * (ages >= 0)).reshape(-1, count)
            for each in (memories, [0.9], [0.95])
        )
        self.bases, self.context = len(memories) + 1, context
        self.growth = 1 + np.outer(1 - np.array([*memories, 0.9]), np.arange(horizon) // period)
        keep(self, plain=plain, robust=robust, spread=spread)

    def totals(self, weights: torch.Tensor, *terms: torch.Tensor) -> torch.Tensor:
        """Map terms of shape (rows, context) to (terms, rows, memories, steps)."""
        folded = pad(torch.stack(terms), (self.margin, 0)).unflatten(2, (-1, self.period))
        cycles = -(-(self.margin + self.steps) // self.period)
        totals = (weights @ folded).reshape(*folded.shape[:2], -1, cycles * self.period)
        return totals[..., self.margin : self.margin + self.steps]

    def forward(self, x: torch.Tensor, observed: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the bases, where they are known and their spreads, (rows, bases or 1, steps)."""
        means, known = ratio(*self.totals(self.plain, x * observed, observed))
        tried = known[:, 0, : self.context] * observed
        misses = (x - means[:, -1, : self.context]).abs() * tried
        surprise = misses * (tried.sum(1, True) + 1e-3) / (misses.sum(1, True) + 1e-3)
        trust = observed / (1 + torch.where(tried > 0, surprise, 1).square())
        robust, _ = ratio(*self.totals(self.robust, x * trust, trust))
        usual, seen = self.totals(self.spread, surprise.clamp(max=6), tried) + 2
        spread = torch.cat([torch.ones_like(means), usual / seen], 1)
        return torch.cat([means, robust], 1), known[:, :1], spread


class Smoothers(nn.Module):
    def __init__(self, context: int, horizon: int, season: int) -> None:
        super().__init__()
        periods = [x for x in (season, 7 * season) if x <= context]
        self.cycles = nn.ModuleList(
            Cycles(context, horizon, *each) for each in zip(periods, _MEMORIES, strict=False)
        )
        self.reach = min(horizon, context // 3, *periods)
        context = min(context, max(512, 6 * horizon, 2 * season))  # The rest use only these steps.
        self.context, self.lag = context, season if 2 * season <= context else 1
        sizes = [3, *(each.bases for each in self.cycles)]
        slopes = np.exp(-np.arange(context - self.lag)[::-1, None] / [context, max(horizon, 4)])

        ranks, span = np.arange(1, 21), min(max(6 * horizon, 4 * season, 20), context - 1)
        back = np.round(ranks + max(span - 20, 0) * (ranks / 20) ** 1.7).astype(int)
        origins = np.unique(np.maximum(context - back, 1))
        leads = np.unique(np.round(np.geomspace(1, self.reach, 5)).astype(int))
        places = origins + leads[:, None] - 1
        # The forecast's own origin comes after the trials', so one product smooths for them all.
        ages = np.append(origins, context)[:, None] - np.arange(context)
        last = np.maximum(ages, 1.0) ** -10
        fading = [last + np.exp(-abs(ages) / x) for x in np.geomspace(1.5, max(context, 8), 4)]
        keep(
            self,
            slopes=slopes,
            times=np.arange(1.0 - context, horizon + 1),
            growth=np.concatenate([np.ones((3, horizon)), *(x.growth for x in self.cycles)]),
            family=np.repeat(np.arange(len(sizes)), sizes),
            smoothing=(np.stack([last, *fading]) * (ages > 0)).reshape(-1, context).T,
            places=np.minimum(places, context - 1),
            shares=(nearness(leads, self.reach)[..., None] * (places < context)).reshape(3, -1).T,
        )

    def forward(self, x: torch.Tensor, observed: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the bases, spreads, levels, log errors and usable bases of jaxtrain's `Bank`."""
        context, lag, skipped = self.context, self.lag, x.shape[1] - self.context
        cycles = [[part[..., skipped:] for part in each(x, observed)] for each in self.cycles]
        x, observed = x[:, skipped:], observed[:, skipped:]
        pairs = observed[:, lag:] * observed[:, :-lag]
        slopes = (pairs * (x[:, lag:] - x[:, :-lag])) @ self.slopes
        lines = pad(slopes / (lag * (pairs @ self.slopes + 0.5)), (1, 0))[..., None] * self.times
        families = [(lines, torch.ones_like(lines[:, :1]), torch.ones_like(lines)), *cycles]
        values, known, spread = (torch.cat(parts, 1) for parts in zip(*families, strict=True))
        masks = known[..., :context] * observed[:, None]
        mask = masks[:, self.family]
        residuals = (x[:, None] - values[..., :context]) * mask / spread[..., :context]

        totals = (residuals @ self.smoothing).unflatten(2, (5, -1))
        weights = (masks @ self.smoothing).unflatten(2, (5, -1))[:, self.family]
        levels, has_level = ratio(totals, weights)  # (rows, bases, levels, origins)
        levels = pad(levels, (0, 0, 0, 1))

        # (rows, bases, levels, leads, origins)
        counted = mask[:, :, None, self.places] * has_level[:, :, :1, None, :-1]
        errors = (residuals[:, :, None, self.places] - levels[:, :, :, None, :-1]).abs()
        errors = errors * spread[:, :, None, self.places]
        counts, naive, own = (
            term.flatten(3) @ self.shares
            for term in (counted, counted * errors[:, :1, :1], counted * errors)
        )
        naive = 0.003 + (naive + 0.5) / (counts + 0.5)
        own = 0.003 + own / counts.clamp(min=1e-6)
        log_errors = naive[:, :1].log() + (own / naive).log() * counts / (counts + 2)
        usable = (known[..., context:].mean(2) >= 0.5)[:, self.family]
        ahead = values[..., context:], spread[..., context:]
        return *ahead, levels[..., -1], log_errors.permute(0, 3, 1, 2), usable


class Blend(Forecaster):
    def __init__(self, given: Given) -> None:
        super().__init__()
        context, horizon, season = (given.settings[x] for x in ("context", "horizon", "season"))
        self.context, self.lag = context, season if season < context else 1
        self.smoothers = Smoothers(context, horizon, season)
        for name in ("first", "second", "gates", "decode", "shared", "step", "output"):
            setattr(self, name, given.linear(f"net/{name}"))
        for name in ("preference", "log_sharpness", "log_width", "spread_powers"):
            setattr(self, name, given.parameter(f"net/{name}"))
        self.dropout = nn.Dropout(given.rate("net/dropout"))

        leads, reach = np.arange(1, horizon + 1), self.smoothers.reach
        scores = [statistics.NormalDist().inv_cdf(level) for level in _LEVELS]
        gap, level = np.indices((len(_LEVELS) - 1, len(_LEVELS)))
        keep(
            self,
            robust=2 + np.cumsum([each.bases for each in self.smoothers.cycles]),
            shares=nearness(leads, horizon),
            tried=nearness(np.minimum(leads, reach), reach),
            beyond=0.4 * np.log(np.maximum(leads / reach, 1)),
            clock=2 * leads / horizon - 1,
            outwards=np.diff(scores)[:, None] * ((gap < level) * 1.0 - (gap < _LEVELS.index(0.5))),
            levels=_LEVELS,
        )

    def losses(
        self, values: torch.Tensor, observed: torch.Tensor, zero: torch.Tensor, scale: torch.Tensor
    ) -> torch.Tensor:
        """Only the learnt layers use mixed precision. Sums of data stay in float32."""
        x, future = values[:, : self.context], values[:, self.context :]
        device = x.device.type
        with torch.autocast(device, enabled=False):
            bases, spread, levels, log_errors, usable = self.smoothers(x, observed)
            growth, log_spreads = self.smoothers.growth * spread, spread[:, self.robust].log().mT
        hidden = self.dropout(relu(self.first(self.summary(x, observed, zero, levels, log_errors))))
        hidden = hidden + self.dropout(relu(self.second(hidden)))
        logits = self.gates(hidden).float().reshape(log_errors.shape) + 5 * self.preference

        with torch.autocast(device, enabled=False):
            logits = logits - 6 * (5 * self.log_sharpness).exp() * log_errors
            logits = logits.masked_fill(~usable[:, None, :, None], -torch.inf)
            weights = logits.flatten(2).softmax(2).reshape(logits.shape)
            by_base = weights.sum(3).mT @ self.shares
            by_level = (weights * levels[:, None]).sum(3).mT @ self.shares
            loc = (by_base * bases + by_level * growth).sum(1)
            typical = (weights.detach() * log_errors).sum((2, 3))
            width = 1.25 * (typical @ self.tried + self.beyond).exp()
            powers = 0.7 / len(self.robust) + 5 * self.spread_powers
            width = width * (log_spreads @ powers).exp()

        fixed = loc.detach()
        rivals = (bases + levels[..., 3:4] * growth - fixed[:, None]) / width[:, None]
        own = soft_clip(fixed), width / ((fixed - zero).abs() + width), self.clock.expand_as(fixed)
        decoded = self.decode(hidden).reshape(*fixed.shape, -1)
        seen = [decoded, soft_clip(rivals).mT, torch.stack(own, -1), log_spreads]
        steps = self.step(torch.cat(seen, -1))
        steps = relu(steps + self.shared(hidden)[:, None])
        outputs = self.output(torch.cat([steps, decoded], -1)).float()

        with torch.autocast(device, enabled=False):
            wider = 4 * torch.tanh((outputs[..., -1] + 5 * self.log_width @ self.shares) / 4)
            standard = positive(outputs[..., 1:-1]) @ self.outwards
            offsets = (width * wider.exp())[..., None] * standard
            errors = (future - loc - width * outputs[..., 0])[..., None] - offsets
            return 2 * scale * (errors * (self.levels - (errors < 0).float())).mean(-1)

    def summary(
        self,
        x: torch.Tensor,
        observed: torch.Tensor,
        zero: torch.Tensor,
        levels: torch.Tensor,
        log_errors: torch.Tensor,
    ) -> torch.Tensor:
        pairs = observed[:, self.lag :] * observed[:, : -self.lag]
        changes = pairs * (x[:, self.lag :] - x[:, : -self.lag])
        typical = changes.abs().sum(1, keepdim=True) / (pairs.sum(1, keepdim=True) + 1e-3)
        best = log_errors.amin((2, 3), keepdim=True)
        seen = [
            soft_clip(changes[:, -4:] / (typical + 1e-3)) / 2,
            torch.tanh(log_errors - best),
            soft_clip((levels - levels[..., :1]) / best[:, -1].exp()) / 2,
            best,
            torch.log(typical + 1e-2),
            8 / (zero.abs() + 8),
            observed.mean(1, keepdim=True),
        ]
        return torch.cat([part.flatten(1) for part in seen], 1)
