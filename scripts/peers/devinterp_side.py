"""Runs in devinterp's own environment, and answers one request for each line of input."""

import itertools
import json
import os
import sys
import time
import warnings

os.environ["TQDM_DISABLE"] = "1"

import losses
import numpy as np
import torch
from devinterp.optim import SGMCMC
from devinterp.slt.sampler import sample_single_chain

# Its DataLoader only keeps time. Batches are cut from tensors in memory, the fastest way there is.
TICKS = [{"input_ids": torch.zeros(1)}] * 4096


def open_problem(path):
    stored = np.load(path)
    data = [torch.tensor(stored[name]) for name in stored if name.startswith("data")]
    data = [x.float() if x.is_floating_point() else x.long() for x in data]
    if (name := str(stored["loss"])).startswith("EleutherAI"):
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, data, lambda model, tokens: model(tokens, labels=tokens).loss
    weights = [torch.tensor(stored[name]).float() for name in stored if name.startswith("weight")]
    loss = getattr(losses, name)
    return torch.nn.ParameterList(weights), data, lambda w, *batch: loss(torch, list(w), *batch)


def chain(problem, seed, steps, batch_size, method="sgld", **settings):
    """Each step's loss, and the time at which it ended. A chain that diverges is cut short."""
    (model, data, loss), record = problem, []
    n = len(data[0])
    epochs = (torch.randperm(n)[: n - n % batch_size].split(batch_size) for _ in itertools.count())
    batches = itertools.chain.from_iterable(epochs)

    def evaluate(model, _):
        rows = next(batches)
        return loss(model, *(x[rows] for x in data)), {}

    sample_single_chain(
        model,
        TICKS,
        evaluate,
        dict.fromkeys(name for name, _ in model.named_parameters()),
        num_draws=steps,
        sampling_method=getattr(SGMCMC, method),
        sampling_method_kwargs=settings,
        seed=seed,
        callbacks=[lambda loss, **_: record.append((loss.mean().item(), time.perf_counter()))],
        batch_size=1,
    )
    return np.reshape(record, (-1, 2)).T


def answer(path, threads, chains, **settings):
    torch.set_num_threads(threads)
    problem, start = open_problem(path), time.perf_counter()
    runs = [chain(problem, seed, **settings) for seed in range(chains)]
    return {
        "seconds": time.perf_counter() - start,
        "loss": np.mean([loss[len(loss) // 2 :].mean() for loss, _ in runs]),
        "step": np.median(np.diff(runs[0][1])),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        print(json.dumps(answer(**json.loads(line))), flush=True)
