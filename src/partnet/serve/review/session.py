"""The state of one run of `partnet review`: the items, their proposals, and the decisions in the labels file."""

import hashlib
import os
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from partnet.errors import PartnetError
from partnet.serve.review.active_learning import MIN_SUSPECT_CONFIDENCE, UNLABELLED, ActiveLearner, Proposals
from partnet.serve.review.features import ModelPredictions
from partnet.serve.review.inputs import Item
from partnet.serve.review.labels_file import Decision, Entry, LabelsFile, normalize_label

SIMILAR_IMAGE_COUNT = 6


@dataclass(frozen=True)
class Change:
    item_id: str
    decision: Decision
    previous_label: str  # The label that the page showed when the person decided.


class ReviewSession:
    """Not thread-safe: the application calls it from one thread, except for reading `items`."""

    def __init__(
        self, labels_file: LabelsFile, items: list[Item], features: np.ndarray, predictions: ModelPredictions | None
    ) -> None:
        self.items, self.indices = items, {item.id: index for index, item in enumerate(items)}
        self.run_id = secrets.token_hex(8)
        self.file_id = hashlib.blake2b(os.fsencode(labels_file.path.resolve()), digest_size=8).hexdigest()
        self._file, self._predictions, self._learner = labels_file, predictions, ActiveLearner(features)
        self._revision, self._fitted_revision = 0, -1
        self._item_revisions = np.zeros(len(items), int)
        self._class_names: list[str] = []  # Those that `_proposals` indexes.
        self._proposals: Proposals | None = None
        self._file.reload_if_modified()  # Extracting the features may have taken minutes.
        self._entries = self._add_items_to_file()
        self._fit_learner()
        self._file.save()

    def get_state(self) -> dict[str, Any]:
        """Return everything that the page shows, with current proposals."""
        self._merge_external_edits()
        self._fit_learner()
        other_labels = {entry.decision.label for entry in self._file.entries.values()} - {""}
        return {
            "runId": self.run_id,
            "fileId": self.file_id,
            "fileName": self._file.path.name,
            "hasModel": self._predictions is not None,
            "classNames": sorted({*other_labels, *(self._predictions.class_names if self._predictions else ())}),
            "revision": self._revision,
            "items": self._describe_items(range(len(self.items))),
        }

    def get_changes(self, since_revision: int) -> dict[str, Any]:
        self._merge_external_edits()
        changed = np.flatnonzero(self._item_revisions > since_revision).tolist()
        return {"runId": self.run_id, "revision": self._revision, "items": self._describe_items(changed)}

    def get_next_query(self, as_group: bool) -> dict[str, Any]:
        self._merge_external_edits()
        self._fit_learner()
        available_mask = np.array([entry.decision.status == "unreviewed" for entry in self._entries])
        query = (self._learner.select_group if as_group else self._learner.select_query)(available_mask)
        return {"isGroup": query.is_group, "items": self._describe_items(query.indices.tolist())}

    def get_similar_items(self, index: int) -> dict[str, Any]:
        """Return the ids of the most similar labelled items, for each class that the item may have."""
        record, labels = self._describe_item(index), np.array(self._get_known_labels(), object)
        labels[index] = ""
        class_names = dict.fromkeys(
            filter(None, map(record.get, ("label", "proposal", "original", "suspect", "runnerUp")))
        )
        neighbors = {
            name: self._learner.find_neighbors(index, labels == name, SIMILAR_IMAGE_COUNT) for name in class_names
        }
        return {
            "classes": [[name, [self.items[i].id for i in found]] for name, found in neighbors.items() if len(found)]
        }

    def apply_changes(self, changes: Sequence[Change]) -> dict[str, Any]:
        """Write `changes` to disk. A change is rejected if another tab or program has relabelled its item."""
        self._merge_external_edits()
        previous_decisions: dict[int, Decision] = {}
        conflicts, invalid, unknown_count = [], [], 0
        for change in changes:
            if (index := self.indices.get(change.item_id)) is None:
                unknown_count += 1
                continue
            try:
                label, previous_label = map(normalize_label, (change.decision.label, change.previous_label))
            except ValueError:
                invalid.append(index)  # Failing the request would block the page's later changes.
                continue
            if (entry := self._entries[index]).decision.label in (previous_label, label):
                previous_decisions.setdefault(index, entry.decision)
                entry.decision = Decision(label, change.decision.skipped and not label)
            else:
                conflicts.append(index)
        try:
            self._file.save()
        except PartnetError:
            for index, decision in previous_decisions.items():
                self._entries[index].decision = decision
            raise
        self._mark_changed(list(previous_decisions))
        return {
            "conflicts": self._describe_items(conflicts),
            "invalid": self._describe_items(invalid),
            "unknownCount": unknown_count,
        }

    def close(self) -> int:
        """Save the latest proposals, and return the number of labelled items."""
        self._merge_external_edits()
        self._fit_learner()
        self._file.save()
        return sum(bool(entry.decision.label) for entry in self._entries)

    def _add_items_to_file(self) -> list[Entry]:
        return [self._file.add_sample(item.key, item.sample, item.extra_columns) for item in self.items]

    def _mark_changed(self, indices: list[int]) -> None:
        self._revision += 1
        self._item_revisions[indices] = self._revision

    def _merge_external_edits(self) -> None:
        if not self._file.reload_if_modified():
            return
        previous_entries, self._entries = self._entries, self._add_items_to_file()
        changed, is_stale = [], False
        for index, (previous, entry) in enumerate(zip(previous_entries, self._entries, strict=True)):
            entry.proposal = previous.proposal
            if entry.decision == previous.decision:
                continue
            if self._item_revisions[index] and entry.is_untouched():
                # A spreadsheet that was opened before this run's decision has saved its old copy of the row.
                entry.decision, is_stale = previous.decision, True
            else:
                changed.append(index)
        self._mark_changed(changed)
        if is_stale:
            self._file.save()

    def _get_known_labels(self) -> list[str]:
        return [
            entry.decision.label or ("" if entry.decision.skipped else item.original_label)
            for entry, item in zip(self._entries, self.items, strict=True)
        ]

    def _fit_learner(self) -> None:
        if self._fitted_revision == self._revision:
            return
        labels = self._get_known_labels()
        self._class_names = sorted(set(labels) - {""})
        class_indices = {name: index for index, name in enumerate(self._class_names)}
        self._proposals = self._learner.fit(np.array([class_indices.get(label, UNLABELLED) for label in labels]))
        self._fitted_revision = self._revision
        if source := self._predictions or self._proposals:
            names = self._predictions.class_names if self._predictions else self._class_names
            best = zip(source.classes[:, 0].tolist(), source.confidences[:, 0].tolist(), strict=True)
            for entry, (class_index, confidence) in zip(self._entries, best, strict=True):
                entry.proposal = names[class_index], confidence

    def _describe_items(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        return [self._describe_item(index) for index in indices]

    def _describe_item(self, index: int) -> dict[str, Any]:
        item, decision = self.items[index], self._entries[index].decision
        record: dict[str, Any] = {
            "id": item.id,
            "name": item.name,
            "label": decision.label,
            "skipped": decision.skipped,
            "original": item.original_label,
            "proposal": "",
            "runnerUp": "",
            "confidence": None,
            "suspect": "",  # The class that the image resembles, if its label is suspect.
        }
        if self._proposals and self._proposals.suspect_mask[index]:
            record["suspect"] = self._class_names[self._proposals.classes[index, 0]]
        if source := self._predictions or self._proposals:
            names = self._predictions.class_names if self._predictions else self._class_names
            record["proposal"], record["runnerUp"] = (names[other] for other in source.classes[index].tolist())
            record["confidence"], record["runnerUpConfidence"] = (
                round(p, 4) for p in source.confidences[index].tolist()
            )
        if self._predictions:
            record["unfamiliar"] = bool(self._predictions.unfamiliar_mask[index])
            # A person who corrects the model has seen its prediction, so only an unconfirmed label is suspect here.
            is_disputed = not decision.label and item.original_label not in ("", record["proposal"])
            if is_disputed and record["confidence"] >= MIN_SUSPECT_CONFIDENCE:
                record["suspect"] = record["proposal"]
        return record
