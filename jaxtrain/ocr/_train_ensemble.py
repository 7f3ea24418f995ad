"""Training an ensemble's members in turn, each without one fold of the lines."""

import dataclasses
from typing import Any

from jaxtrain._base import note
from jaxtrain._run import TRAINING_TEXT, Learnt, RunFolder, recording_run
from jaxtrain.ocr._ensemble import Ensemble
from jaxtrain.ocr._ngrams import packed
from jaxtrain.ocr._options import OcrOptions
from jaxtrain.ocr._recognizer import Recognizer
from jaxtrain.ocr._resuming import Request, member_defaults
from jaxtrain.ocr._splits import Splitter
from jaxtrain.ocr._train_network import Job, train_network


def train_ensemble(
    job: Job, splitter: Splitter, options: OcrOptions, request: Request, folder: RunFolder | None
) -> Ensemble:
    """Each member leaves out one fold, and validates on that unless other lines were given.

    The first member chooses the options that were not given, for all of them.
    """
    if job.held_out:  # The folds validate nothing, so they may hold learnt lines.
        splitter = dataclasses.replace(splitter, learnt=Learnt())
    folds, text = splitter.folds(list(job.displayed), options.ensemble), packed(job.texts)
    if folder is not None and not request.is_resumed:
        folder.include(TRAINING_TEXT, text)
    config = {"stopper": None, "task": {"members": len(folds)}}
    members: list[Recognizer] = []
    first: dict[str, Any] = {}
    ways = {"resume": options.resume, "overwrite": options.overwrite}
    with recording_run(folder, "ocr", config, **ways) as finish:
        for index, fold in enumerate(folds):
            note(f"Member {index}, of 0 to {len(folds) - 1}:", options.progress)
            left_out, own_folder = set(fold), folder and folder.member(index)
            displayed = {line: x for line, x in job.displayed.items() if line not in left_out}
            own = dataclasses.replace(job, displayed=displayed, held_out=job.held_out or fold)
            defaults = member_defaults(own_folder, first)
            changes = {name: x for name, x in defaults.items() if name not in request.given}
            changes |= {"seed": options.seed + index, "resume": folder is not None}
            settings = dataclasses.replace(options, overwrite=False, **changes)
            members.append(train_network(own, settings, own_folder))
            assert members[0].run is not None
            first = members[0].run.config["task"]["options"]
        run = finish([member.run for member in members])
    return Ensemble(members, run, text)
