"""Trains, saves and resumes one of DeepSpeed's features, with the fixes or without, and judges the two together.

Nothing of the harness watches these runs: a run is its losses, rates, norms and the bits of its weights.
"""

import hashlib
import pickle
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from plain_training import (
    ADAMW,
    ROWS,
    config,
    convert_with_stock,
    import_compiled_adams,
    try_on_ranks,
    warnings_of_fixes,
    weights,
)
from torch import nn

import harness.fixes

WIDTH, SAVED_AT, STEPS = 8, 3, 5
RESUMES = ("native", "stock-converter", "our-converter")
ON_ONE_RANK = "one-rank"  # from what the stock converter made of the run without the fixes
DIRECTLY = "one-rank-directly"  # from the shards of that run


@dataclass
class Feature:
    stage: int
    sections: dict = field(default_factory=dict)  # of the config
    zero: dict = field(default_factory=dict)
    model: str = "plain"
    client: object = None  # makes the script's own optimizer from the model
    schedule: object = None  # makes the script's own scheduler from the optimizer
    changed_by: str = ""  # the fix that is meant to change its training
    left_by: tuple = ()  # the fixes that must warn that they leave it alone

    @property
    def needs_compiler(self):
        optimizer = self.sections.get("optimizer", ADAMW)
        return optimizer["type"] in ("Adam", "AdamW", "Muon") and not optimizer["params"].get("torch_adam")

    @property
    def needs_two_ranks(self):
        return self.model in ("pipeline", "experts") or "zero_hpz_partition_size" in self.zero


class Network(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.first, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down, self.last = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH), nn.Linear(WIDTH, WIDTH)
        if kind == "tied":
            self.last.weight = self.first.weight
        if kind == "unused":
            self.spare = nn.Linear(3, 3)
        if kind == "buffer":
            self.register_buffer("offset", torch.zeros(WIDTH))
        if kind == "frozen":  # the same in every run, as a pretrained base is
            torch.manual_seed(100)
            self.first = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        if kind == "experts":
            from deepspeed.moe.layer import MoE

            self.mixture = MoE(WIDTH, nn.Linear(WIDTH, WIDTH), num_experts=2, ep_size=2, use_rts=False)

    def forward(self, inputs):
        hidden = self.norm(self.first(inputs))
        if self.kind == "buffer":
            self.offset += 0.125
            hidden = hidden + self.offset.to(hidden.dtype)
        if self.kind == "experts":
            hidden = hidden + self.mixture(hidden)[0]
        if self.kind == "recomputed":
            return self.last(torch.utils.checkpoint.checkpoint(self.block, hidden, use_reentrant=True))
        return self.last(self.block(hidden))

    def block(self, hidden):
        return hidden + self.down(torch.tanh(self.up(hidden)))


def squared_error(outputs, labels):
    return (outputs.float() - labels.float()).square().mean()


def build(feature, seed, universal=False):
    import deepspeed

    sections = {"optimizer": None if feature.client else ADAMW, "clip": 0.5, "accumulate": 2} | feature.sections
    settings = config(feature.stage, zero=feature.zero, **sections)
    settings["checkpoint"]["load_universal"] = universal
    if dist.get_world_size() == 1:
        settings.pop("tensor_parallel", None)
    torch.manual_seed(seed)
    if feature.model == "pipeline":
        layers = [nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)]
        model = deepspeed.PipelineModule(layers, num_stages=2, loss_fn=squared_error, partition_method="uniform")
    elif feature.model == "zero-init":
        with deepspeed.zero.Init(config_dict_or_path=settings):
            model = Network(feature.model)
    else:
        model = Network(feature.model)
    client = feature.client and feature.client(model)
    parameters = None if client else [parameter for parameter in model.parameters() if parameter.requires_grad]
    return deepspeed.initialize(
        model=model, config=settings, model_parameters=parameters, optimizer=client, lr_scheduler=feature.schedule
    )[0]


def step(engine):
    """What one step shows of the run, on every rank."""
    generator = torch.Generator().manual_seed(100 * engine.global_steps + dist.get_rank(engine.data_parallel_group))
    accumulate, dtype = engine.gradient_accumulation_steps(), engine.get_data_types()[0]
    batches = [tuple(torch.randn(2, ROWS // 4, WIDTH, generator=generator).to(dtype)) for _ in range(accumulate)]
    if engine.pipeline_parallelism:
        loss = engine.train_batch(iter(batches))
    else:
        for index, (inputs, labels) in enumerate(batches):
            loss = squared_error(engine(inputs), labels)
            engine.backward(loss)
            if engine.managed_gradient_accumulation() or index == accumulate - 1:
                engine.step()
    bits = hashlib.sha256(weights(engine.module).numpy().tobytes()).hexdigest()
    assert loss.isfinite()
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, (loss.item(), [float(rate) for rate in engine.get_lr()], bits))
    return by_rank


def run_part(feature, part, folder):
    if part == "train":
        engine = build(feature, seed=0)
        before = [step(engine) for _ in range(SAVED_AT)]
        engine.save_checkpoint(folder, tag="native")
        return before + [step(engine) for _ in range(SAVED_AT, STEPS)]
    if part == ON_ONE_RANK:
        folder, part = folder.parent / "none", "stock-converter"
    elif part == DIRECTLY:
        folder, part = folder.parent / "none", "native"
    elif part != "native" and dist.get_rank() == 0:
        convert = convert_with_stock if part == "stock-converter" else harness.convert
        convert(folder / "native", folder / part)
    dist.barrier()
    engine = build(feature, seed=1, universal=part != "native")
    engine.load_checkpoint(str(folder), tag=part)
    return [step(engine) for _ in range(SAVED_AT, STEPS)]


def run_parts(feature, fixes, parts, folder, plant):
    if feature.needs_compiler:
        import_compiled_adams()
    harness.fixes.apply(fixes)
    if plant:
        plant()
    for part in parts:
        with warnings_of_fixes() as warned:
            steps = run_part(feature, part, folder)
        if dist.get_rank() == 0:
            (folder / f"{part}.pickle").write_bytes(pickle.dumps((steps, warned)))
        dist.barrier()


@dataclass
class Side:
    steps: dict = field(default_factory=dict)  # by part
    crashes: dict = field(default_factory=dict)
    warned: list = field(default_factory=list)

    def resumes(self, part):
        return part in self.steps and self.steps[part] == self.steps["train"][SAVED_AT:]


def run_side(session, feature, fixes, folder, plant=None, stock=None):
    folder /= fixes
    folder.mkdir()
    side = Side()

    def run(parts, ranks):
        """All in one set of processes, and in a new one after a crash."""
        while parts and "train" not in side.crashes:
            outcome, _ = try_on_ranks(session, run_parts, feature, fixes, parts, folder, plant, ranks=ranks, seconds=90)
            while parts and (file := folder / f"{parts[0]}.pickle").exists():
                side.steps[parts.pop(0)], warned = pickle.loads(file.read_bytes())
                side.warned += warned
            if parts:
                side.crashes[parts.pop(0)] = str(outcome.crash)

    run(["train", *RESUMES], ranks=2)
    if (stock or side).resumes("stock-converter") and not feature.needs_two_ranks:
        run([ON_ONE_RANK, DIRECTLY] if stock and "universal" not in feature.left_by else [ON_ONE_RANK], ranks=1)
    return side


def harms(feature, stock, fixed):
    """Each way in which the run with the fixes is worse than the one without."""
    if "train" in fixed.crashes:
        return [f"training crashes: {fixed.crashes['train']}"]
    found = [
        f"the {part} resume is right only without the fixes: {fixed.crashes.get(part, 'its steps differ')}"
        for part in RESUMES
        if stock.resumes(part) and not fixed.resumes(part)
    ]
    if ON_ONE_RANK in stock.steps and ON_ONE_RANK in fixed.crashes:
        found.append(f"the resume on one rank crashes: {fixed.crashes[ON_ONE_RANK]}")
    # The stock converter mixes up the weights of a round robin.
    converted = None if feature.zero.get("round_robin_gradients") else fixed.steps.get(ON_ONE_RANK)
    if converted and (DIRECTLY in fixed.crashes or fixed.steps.get(DIRECTLY, converted) != converted):
        found.append(f"the direct resume is not the converted one: {fixed.crashes.get(DIRECTLY, 'its steps differ')}")
    if not feature.changed_by:
        both = [part for part in ("train", ON_ONE_RANK) if part in stock.steps and part in fixed.steps]
        found += [f"{part} is not bit-identical" for part in both if stock.steps[part] != fixed.steps[part]]
    return found
