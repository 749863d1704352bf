"""Watching a model folder, and deciding whether a live `Reranker` switches to each new model in it."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from wearout.errors import InputError
from wearout.rankers.base import Ranker
from wearout.rankers.bundle import load_with_id, write_ranker
from wearout.rankers.manifest import MANIFEST, model_folder, model_id
from wearout.rankers.model_history import ModelHistory, copy_model
from wearout.runtime.progress import notes
from wearout.serving.gate.decisions import ModelDecision, ModelDecisions
from wearout.serving.gate.paired_test import paired_test
from wearout.serving.gate.stored_copy import StoredCopy
from wearout.serving.reranker import Reranker
from wearout.serving.stores.base import StoreUnavailable

_WORSE = "It is clearly worse."


class LoadedModel(NamedTuple):
    ranker: Ranker
    id: str


class ModelWatcher:
    """Keeps a `Reranker` on the model in a folder, unless that is damaged or clearly worse than the last one.

    Create it, open a `Reranker` with `served.ranker`, pass that to `start`, and then call `poll` regularly
    from one thread. Ranking goes on in other threads meanwhile.
    """

    def __init__(self, path: str | Path, scope: str | None = None):
        """Load the folder's model or, if that is damaged, the one that was last served from the folder.

        Watchers with the same `scope` share their decisions. Each folder of an experiment has its own.
        """
        self._scope = scope
        self._path = Path(path).expanduser().absolute()
        self._handled = self._last_seen = fingerprint(self._path)
        self._history = ModelHistory.of(path)
        self._stored_copy: StoredCopy | None = None
        self.refusal: str | None = None
        """Why the model that is now in the folder is not the one being served."""
        try:
            self.served = self._load_current()
        except InputError as error:
            last_served = self._load_kept(self._history.marked("served"))
            if last_served is None:
                raise
            self.served, self.refusal = last_served, str(error)

    def start(self, live: Reranker) -> None:
        """Test the folder's model against the one served before the restart, and serve the winner."""
        self._live, self._stored_copy = live, StoredCopy(live, self._path)
        if self.refusal is None:
            self._consider(self.served, served_id=self._history.marked("served"))
        if self.refusal is not None:
            self._log_refusal()
        self._keep_served()

    def poll(self) -> bool:
        """Consider the folder's model if it has changed, and has then been left alone since the last poll.

        Returns:
            Whether a model was taken or refused; `refusal` says which.

        Raises:
            StoreUnavailable: The store cannot be read. The next poll tries again.
        """
        before, self._last_seen = self._last_seen, fingerprint(self._path)
        if (
            self._last_seen != before
            or self._last_seen == self._handled
            or not self._live.store_health.readable
        ):
            return False
        earlier = self.served.id, self.refusal
        try:
            self._history = ModelHistory.of(self._path)
            self._consider(self._load_current(), self.served.id)
        except StoreUnavailable:
            raise
        except Exception as error:  # Whatever is wrong with a new model, the old one is served on.
            self.refusal = _describe(error)
        self._handled = self._last_seen
        self._keep_served()
        if self.refusal is not None:
            self._log_refusal()
        elif earlier != (self.served.id, None):
            in_arm = "" if self._live.arm is None else f" in the arm '{self._live.arm}'"
            notes.info("Now serving the new model, %s%s.", self.served.id, in_arm)
        return self.refusal is not None or earlier[0] != self.served.id

    def _consider(self, new: LoadedModel, served_id: str | None) -> None:
        """Serve `new` if it passes, and otherwise the model that was last accepted.

        The store knows best which that is: another worker may have accepted one that this worker missed.
        """
        decisions = ModelDecisions(self._live, self._scope)
        available = {new.id, self.served.id, self._copied_id(), *self._history.ids()}
        accepted_id = decisions.last_accepted(available)
        baseline_id = accepted_id or served_id
        baseline = None if baseline_id in (None, new.id) else self._load_baseline(baseline_id, new)
        if baseline is None:
            self._switch_to(new)
            if accepted_id != new.id:
                decisions.record(ModelDecision(new.id, against=None), overrule=True)
            self.refusal = None
            return

        def check(*_: Ranker) -> None:
            if refusal := self._decide(decisions, baseline, new).refusal:
                raise InputError(refusal)

        try:
            self._live.use(new.ranker, check)
        except StoreUnavailable:
            raise
        except Exception as error:
            self._switch_to(baseline)
            self.refusal = _describe(error)
        else:
            self.served, self.refusal = new, None

    def _decide(self, decisions: ModelDecisions, baseline: LoadedModel, new: LoadedModel) -> ModelDecision:
        earlier, history = decisions.last_about(new.id), self._history
        was_refused = earlier is not None and earlier.refusal is not None
        if history.marked("promoted") == new.id or (history.marked("restored") == new.id and not was_refused):
            return decisions.record(ModelDecision(new.id, baseline.id), overrule=True)
        if earlier is not None and earlier.against == baseline.id:
            return decisions.record(earlier, overrule=False)

        test, refusal = paired_test(baseline.ranker, new.ranker, self._live.recent_log()), None
        if test is None:
            notes.info("The store has too few usable clicks to test the model %s.", new.id)
        elif test.is_clearly_worse:
            refusal = f"{_WORSE} {test}"
        else:
            notes.info("The model %s is not clearly worse. %s", new.id, test)
        return decisions.record(ModelDecision(new.id, baseline.id, refusal), overrule=False)

    def _switch_to(self, model: LoadedModel) -> None:
        if model.id != self.served.id:
            self._live.use(model.ranker)
            self.served = model

    def _load_current(self) -> LoadedModel:
        return LoadedModel(*load_with_id(model_folder(self._path)))

    def _load_baseline(self, wanted: str | None, new: LoadedModel) -> LoadedModel | None:
        """The model to compare `new` with. If the wanted one is lost, the one in use stands in for it."""
        kept = None if wanted == self.served.id else self._load_kept(wanted)
        return kept or (None if self.served.id == new.id else self.served)

    def _load_kept(self, wanted: str | None) -> LoadedModel | None:
        if wanted is None:
            return None
        try:
            if self._stored_copy and wanted not in self._history.ids() and wanted == self._copied_id():
                ranker = self._stored_copy.load()
            else:
                ranker = load_with_id(self._history.path_of(wanted))[0]
        except (InputError, ImportError) as error:
            notes.warning("The model that was served before cannot be used. %s", error)
            return None
        ranker.model_id = wanted  # A copy that was written anew has another manifest.
        return LoadedModel(ranker, wanted)

    def _copied_id(self) -> str | None:
        return self._stored_copy.model_id() if self._stored_copy else None

    def _keep_served(self) -> None:
        """Copy the served model to the folder's history and the store, where a restarted server finds it."""
        history, served = self._history, self.served

        def write(draft: Path) -> None:
            if model_id(history.folder) == served.id:
                copy_model(history.folder, draft)
            else:  # The whole folder was replaced, its history too.
                write_ranker(served.ranker, draft)

        # Another worker may be doing the same, or the folder may be read-only. Training keeps copies as well.
        with suppress(OSError, ValueError):
            if model_id(history.folder) and _is_own(history.folder):
                if history.marked("served") != served.id:
                    history.set_mark("served", served.id)
                history.add(served.id, write)
        source = history.folder if model_id(history.folder) == served.id else history.path_of(served.id)
        if self._stored_copy and source.is_dir():
            with suppress(OSError, ValueError):  # The store may be refusing writes.
                self._stored_copy.save(source, served.id)

    def _log_refusal(self) -> None:
        folder = shlex.quote(str(self._path))
        advice = (
            f"'wearout rollback {folder} --to {self.served.id}' puts the served model back in the folder."
        )
        if self.refusal and self.refusal.startswith(_WORSE):
            advice += f" 'wearout promote {folder}' serves the new one all the same."
        notes.warning("The new model was refused. %s %s", self.refusal, advice)


class Fingerprint(NamedTuple):
    """Changes with any of a model's own files, and with `promote`, but not with a store beside them."""

    files: frozenset[tuple[str, int, int, int]]
    model_id: str | None
    promoted: str | None


class _ListedFiles(msgspec.Struct):
    checksums: dict[str, str]


def fingerprint(path: Path) -> Fingerprint:
    found, current, promoted = {}, None, None
    with suppress(OSError, ValueError):  # What was found so far tells one damaged state from another.
        folder = model_folder(path)
        current, promoted = model_id(folder), ModelHistory(folder).marked("promoted")
        for name in msgspec.json.decode((folder / MANIFEST).read_bytes(), type=_ListedFiles).checksums:
            found[name] = (folder / name).stat()
    files = frozenset((name, file.st_ino, file.st_size, file.st_mtime_ns) for name, file in found.items())
    return Fingerprint(files, current, promoted)


def _is_own(folder: Path) -> bool:
    """Whether this process's user owns a folder. In another user's, our files could block their training."""
    return not hasattr(os, "geteuid") or folder.stat().st_uid == os.geteuid()


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, InputError) else f"{error!r}."
