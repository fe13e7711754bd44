"""Speculative decoding with drafts from text that the reply is likely to repeat.

Each position's random number is drawn beforehand. So a draft token is accepted exactly when it is the token that would
have been sampled there, and the reply is the same with and without drafts.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from binac_fast.engine.decode import IDLE, ROUND, DecodeBatch, Rows, Sampled, Seat
from binac_fast.engine.kv_cache import SCRATCH, PrefixCache
from binac_fast.engine.request import Request
from binac_fast.model.decoder import Decoder
from binac_kernels.transfer import fill

TEXT = 4096  # a row drafts from at most this many of its text's last tokens
SUFFIX = 8  # the most tokens of a row's end that are compared
NO_TOKEN = -1


def draft_texts(requests: Sequence[Request]) -> list[np.ndarray]:
    """Return what each request drafts from: its related texts, each ended by NO_TOKEN, its context and its reply."""
    related = {id(text): text for request in requests for text in request.related}
    arrays = {key: np.array([*text, NO_TOKEN]) for key, text in related.items()}
    return [
        np.concatenate([*(arrays[id(text)] for text in r.related if text is not r.ids), r.context.followed_by(r.ids)])
        for r in requests
    ]


class DraftBatch(DecodeBatch):
    """A pass feeds each row's token and up to `span` − 1 drafted ones, as that many rows that share their slots.

    How far a row gets depends on what is sampled, so its state is on the device. Load it anew for each round.
    """

    def __init__(
        self, decoder: Decoder, cache: PrefixCache, rows: int, width: int, truncates: bool, span: int, text: int
    ) -> None:
        super().__init__(decoder, cache, rows * span, width, truncates)
        self.span, self.reach, self._kept = span, ROUND * span, text
        with decoder.runtime.device:
            # Each row's text ends at column SUFFIX + `text` when it is loaded, and grows by what is accepted.
            self.text = torch.zeros(rows, SUFFIX + text + self.reach + span, dtype=torch.int64)
            self.uniform, self.logp = torch.zeros(2, rows, self.reach + span)
            self.lengths, self.ends, self.made = self._state = torch.zeros(3, rows, 1, dtype=torch.int64)
            self._offsets, self._suffix = torch.arange(span), torch.arange(SUFFIX)
            self._columns = torch.arange(self.text.shape[1] - SUFFIX)
            # A match on a later token of the suffix outweighs all earlier ones, and any match a later column.
            self._worth = len(self._columns) * 2**self._suffix

    def load(self, seats: Sequence[Seat]) -> None:
        seats = [*seats, *[IDLE] * (len(self.text) - len(seats))]
        super().load([seat for seat in seats for _ in range(self.span)])
        text, end = np.full(self.text.shape, NO_TOKEN), SUFFIX + self._kept
        for row, seat in zip(text, seats, strict=True):
            latest = [seat.token] if seat.text is None else seat.text[-self._kept :]
            row[end - len(latest) : end] = latest
        fill(self.text, torch.from_numpy(text))
        state = [[seat.length for seat in seats], [len(seat.slots) for seat in seats], [0] * len(seats)]
        fill(self._state, torch.tensor(state)[:, :, None])

    def begin_round(self, uniform: np.ndarray) -> list[int]:
        padded = np.zeros(self.uniform.shape, np.float32)
        padded[: len(uniform), : self.reach] = uniform
        fill(self.uniform, torch.from_numpy(padded))
        return (self._ends + 1 - self._lengths)[:: self.span].tolist()

    def results(self) -> list[Sampled]:
        return self._cut(self.text[:, SUFFIX + self._kept :], self.logp, self.made[: len(self._left), 0].tolist())

    @torch.no_grad()
    def step(self) -> None:
        fed, worth = self._draft()
        places, wanted = self.made + self._offsets, self.lengths + self.made + self._offsets
        lengths, useful = torch.minimum(wanted, self.ends), wanted <= self.ends
        slots = self.table[:: self.span].gather(1, lengths - 1).where(useful, SCRATCH)
        columns = fed, lengths - 1, slots, lengths.int(), self.uniform.gather(1, places)
        rows = Rows._make([*(column.flatten() for column in columns), self.table, self.adapters, *self.sampling])
        if self.tokens.is_cpu:  # rows cost time here, so a draft is only as long as the match behind it
            matched = SUFFIX - ((2**SUFFIX - 1 - worth).float() + 1).log2().ceil()
            useful &= self._offsets <= (matched - 1).clamp(min=0)
            tokens, logp = self._sample_some(rows, useful.flatten())
        else:
            tokens, logp = self._sample(rows, self.plan)
        tokens = tokens.view_as(fed)
        useful[:, 1:] &= tokens[:, :-1] == fed[:, 1:]
        self.text[:, SUFFIX + self._kept :].scatter_(1, places, tokens)
        self.logp.scatter_(1, places, logp.view_as(fed))
        self.made += useful.cumprod(1).sum(1, keepdim=True)

    def _draft(self) -> tuple[Tensor, Tensor]:
        """Find the best earlier match of each row's suffix.

        Return the tokens to feed, [rows, span]: the row's last token and then what followed the match. Also return
        [rows, 1] with a bit set for each token of the suffix that matched.
        """
        start = self._kept + self.made  # of the suffix
        same = self.text[:, :-1].unfold(1, SUFFIX, 1) == self.text.gather(1, start + self._suffix)[:, None]
        goes_on = (self._columns < start) & (self.text[:, SUFFIX:] != NO_TOKEN)
        best = (((same * self._worth).sum(2) + self._columns) * goes_on).amax(1, keepdim=True)
        origins = (best % len(self._columns)).where(self._offsets > 0, start)
        return self.text.gather(1, origins + (SUFFIX - 1) + self._offsets).clamp(min=0), best // len(self._columns)

    def _sample_some(self, rows: Rows, chosen: Tensor) -> tuple[Tensor, Tensor]:
        some = Rows._make(column[chosen] for column in rows)
        tokens, logp = self._sample(some, self.decoder.plan_decode(some.table, some.lengths))
        places = (chosen.cumsum(0) - 1).clamp(min=0)  # a row that was left out gets another's results, to be ignored
        return tokens[places], logp[places]

    def _some_row_ended(self) -> bool:
        rows = zip(self.results(), self._left, strict=True)
        return any(len(ids) == left or ids[-1] in self._stop_ids for (ids, _), left in rows)
