"""Random `MessagePassing` layers, each with an experiment on it, as Python source.

Every named value has shape [edges, F], so any piece can follow any other. Two things are tracked to keep the comparison
sound. A value is *exact* if no order of evaluation can round it: only those meet a kink, a bound or a tie head on.
Memory is *free* while autograd has not saved it: only that is written, or stock PyG would raise.
"""

import random
import re
from dataclasses import dataclass

from tests.experiments import Case
from tests.random_pieces import (
    AGGREGATES,
    ARGUMENTS,
    CHANGED,
    CHANGES,
    CHECKPOINTS,
    DROPOUTS,
    EFFECTS,
    FINAL,
    HOOKS,
    INTEGERS,
    LINEAR,
    MASKS,
    MODULES,
    NARROWING,
    NOISE,
    OUTSIDE,
    PRODUCTS,
    SENSITIVE,
    SENSITIVE_AGGREGATORS,
    SENSITIVE_CHECKPOINTS,
    SMOOTH_AGGREGATORS,
    TIED_AGGREGATORS,
    UNUSUAL,
    UPDATES,
    VIEWS,
    WRITES,
)

IMPORTS = {
    "import numpy as": "np",
    "import": "torch",
    "from torch import": "bfloat16 float32 float64 nn",
    "from torch.utils.checkpoint import": "checkpoint",
    "from torch.utils.dlpack import": "to_dlpack",
    "from torch_geometric.nn import": "aggr",
    "from torch_geometric.utils import": "scatter softmax",
    "\nfrom tests.experiments import": "Base Reverse exported grid hooked listed scripted scripted_write weighed"
    " scripted_rows scripted_total",
}


@dataclass
class Setting:
    """What the parts of one case agree on."""

    precise: bool  # all is float64
    mixed: bool
    bipartite: bool
    flipped: bool
    checkpointed: bool  # the whole call runs twice, so it may have no side effect
    outputs_share_history: bool = False


def _lines(text):
    return text.strip().splitlines()


def _block(lines, depth):
    return ["    " * depth + line for line in lines]


def _statements(text):
    return [line for each in text.replace(":; ", ":\n    ").split("; ") for line in each.splitlines()]


def _sort_of_checkpoint(rng):
    return rng.choice(["True", "False", "False"])


class _Stage:
    """The body of `message` or `edge_update`."""

    def __init__(self, rng, name, setting, gate=None, checkpointed=False):
        self.rng, self.name, self.precise, self.mixed, self.lines = rng, name, setting.precise, setting.mixed, []
        self.pure = checkpointed or setting.checkpointed
        self.values = ["x_i", "x_j", "e", "x_j"] + ["gate"] * bool(gate)
        self.exact, self.free = {"x_i", "x_j", "e"}, {"x_i", "x_j"}
        self.memory = {name: name for name in self.values}
        self.unused = ["gate"] * bool(gate)
        if gate and gate.memory[gate.result] in gate.free:
            self.free.add("gate")
        if name == "message" and not gate and not self.pure and rng.random() < 0.3:  # the caller's own memory
            self.values.append("u")
            self.unused.append("u")
            self.memory["u"] = "u"
            self.free.add("u")

    def pick(self, among=None):
        """Mostly one that nothing has read, so that little of the code is dead."""
        values = [each for each in self.values if among is None or self.memory[each] in among]
        unused = [each for each in self.unused if each in values]
        chosen = unused[-1] if unused and self.rng.random() < 0.8 else self.rng.choice(values)
        self.unused = [each for each in self.unused if each != chosen]
        return chosen

    def add(self, kind):
        piece, result = self.rng.choice(_lines(kind)), f"{self.name[0]}{len(self.lines)}"
        fields, picked = {"v": result, "i": self.rng.choice(_lines(INTEGERS)), "c": self.rng.choice(_lines(MASKS))}, {}
        fields["r"] = _sort_of_checkpoint(self.rng)
        for key in dict.fromkeys(re.findall(r"{([^vicr])}", piece)):
            among = self.exact if key in "xy" else self.free if key == "u" else None
            if among is not None and not among:
                return
            name = picked[key] = self.pick(among)
            jittered = f"({name} + self.jitter[{int(key == 'q')}])"
            fields[key] = jittered if key in "pq" else f"{name}.to(T)" if key in "AB" and self.mixed else name
        read = {self.memory[name] for name in picked.values()}
        if kind not in (WRITES, EFFECTS, UNUSUAL, OUTSIDE):
            piece = "{v} = " + piece
        self.lines += _statements(piece.format(**fields))
        if kind is WRITES:
            if not (self.precise and read <= self.exact):
                self.exact.discard(self.memory[picked["u"]])
            self.unused.append(picked["u"])
        elif kind not in (LINEAR, VIEWS, EFFECTS) or "detach" in piece:
            self.free -= read | {name for name in ("x_i", "x_j") if name in piece}
        if kind in (LINEAR, PRODUCTS, FINAL) and not self.pure and self.rng.random() < 0.05:
            # An equal value, with a gradient of its own.
            self.lines += [f"self.kept += [{result}, {self.lines[-1].partition(' = ')[2]}]"]
        if "{v} =" in piece:
            self.values.append(result)
            self.unused.append(result)
            self.memory[result] = self.memory[picked["a"]] if kind is VIEWS else result
            if kind in (LINEAR, PRODUCTS):
                self.free.add(result)
            if kind is LINEAR and self.precise and read <= self.exact:
                self.exact.add(result)
        elif kind is not WRITES:
            self.unused += picked.values()

    def fill(self, count):
        kinds = {LINEAR: 5, VIEWS: 2, PRODUCTS: 9, FINAL: 3, SENSITIVE: 2 * self.precise, WRITES: 2.5, EFFECTS: 2.5}
        kinds[UNUSUAL] = self.rng.choice([0, 0, 2, 10])
        kinds |= {DROPOUTS: 1.2, NOISE: 0.8 * self.precise, NARROWING: 0.8 * self.precise}
        kinds |= {OUTSIDE: self.rng.choice([0, 0, 1, 8]), CHECKPOINTS: self.rng.choice([0, 0, 1, 4])}
        kinds[SENSITIVE_CHECKPOINTS] = kinds[CHECKPOINTS] / 2 * self.precise
        if self.rng.random() < 0.3:  # memory and history go wrong only where several of these meet
            kinds |= {VIEWS: 10, WRITES: 10, EFFECTS: 10}
            count += 2
        if self.pure:
            kinds |= {EFFECTS: 0, UNUSUAL: 0, OUTSIDE: 0}
        for kind in self.rng.choices(list(kinds), list(kinds.values()), k=count):
            self.add(kind)
        self.result = self.unused[-1] if self.unused else self.values[-1]
        return self.result

    def source(self, result):
        body = [*self.lines, f"return {result}"]
        used = [name for name in ARGUMENTS if name == "x_j" or re.search(rf"(?<![.\w]){name}\b", "\n".join(body))]
        return [f"def {self.name}(self, {', '.join(used)}):", *_block(body, 1)]


def _methods(rng, setting):
    """The base class, its arguments, and the lines of the methods."""
    lines, gate, precise, pure = [], None, setting.precise, setting.checkpointed
    if rng.random() < 0.25:
        gate = _Stage(rng, "edge_update", setting)
        lines += gate.source(gate.fill(rng.randint(0, 3)))
    stage = _Stage(rng, "message", setting, gate)
    result = stage.fill(rng.randint(1, 4 if gate else 6))
    custom, exact = rng.random() < 0.2 and not pure, stage.memory[result] in stage.exact
    tied = TIED_AGGREGATORS * (precise or exact)
    aggregator = rng.choice(SMOOTH_AGGREGATORS + tied + SENSITIVE_AGGREGATORS * (precise and rng.random() < 0.5))
    if aggregator in tied and exact:
        result += " + 1 / 64" if not precise else " + 2**-20"  # PyG counts a phantom tie at 0
    elif aggregator not in SMOOTH_AGGREGATORS:
        result += " + self.jitter[1].square()"
    elif not custom and rng.random() < 0.15:
        other = rng.choice(_lines(INTEGERS)) + "[:, None]"
        result = rng.choice(
            [f"torch.cat([{result}, x_j], 1)", f"{result}[:, :1]", other if "max" not in aggregator else result]
        )
    lines += stage.source(result)
    if custom:
        lines += [
            "def aggregate(self, inputs, index, dim_size):",
            *_block(rng.choice(_lines(AGGREGATES)).split("; "), 1),
        ]
    if rng.random() < 0.15 and not pure:
        lines += ["def update(self, inputs):", *_block(rng.choice(_lines(UPDATES)).split("; "), 1)]
    node_dim = 0 if re.search(r"n_[ij]", "\n".join(lines)) else rng.choice([0, -2])
    forward = ["return self.propagate(edge_index, **data)"]
    if gate:
        if rng.random() < 0.3:
            forward = ["return gate, self.propagate(edge_index, **data).cumsum(1)"]
            setting.outputs_share_history = True
        forward.insert(0, "gate = data['gate'] = self.edge_updater(edge_index, **data)")
    arguments = f"{aggregator}, node_dim={node_dim}"
    if setting.flipped:
        arguments += ", flow='target_to_source'"
    return "Base", arguments, ["def forward(self, edge_index, **data):", *_block(forward, 1), *lines]


def _inputs(rng, dtypes, setting):
    bipartite, flipped = setting.bipartite, setting.flipped

    def leaf(name, shape, dtype, share):
        layout = ".t().contiguous().t()" if "," in shape and rng.random() < 0.1 else ""
        return f"{name} = grid({shape}).to({dtype}){layout}" + ".requires_grad_()" * (rng.random() < share)

    ends = ["torch.randint(S, (E,))", f"torch.randint({rng.choice(['N', 'N', 'max(N - 2, 1)'])}, (E,))"]
    lines = [
        "layer = convert(Layer(note))" + ".eval()" * (rng.random() < 0.3),
        f"edge_index = torch.stack([{', '.join(ends[:: -1 if flipped else 1])}])",
        leaf("x", "S, F", dtypes[0], 0.85),
        leaf("y", "N, F", dtypes[0], 0.7) if bipartite else "y = x",
        leaf("e", "E, F", dtypes[1], 0.6),
        leaf("w", "E", dtypes[2], 0.5),
        f"s = layer.scratch = grid(E, F).to({dtypes[1]})",
        f"k = torch.randint(3, (E,), dtype=torch.{rng.choice(['int32', 'int64'])})",
        "t, m = 1_700_000_000_000_000_000 + torch.randint(4, (E,)), torch.rand(E) < 0.5",
        "h = (torch.randint(5, (E, 1)) / 10).bfloat16()",
        "n = torch.randint(3, (S,))" + ", torch.randint(3, (N,))" * bipartite,
        "def fresh():",
        "    given.append(e * 1)",
        "    return given[-1]",
        "given = []",
        "inputs = dict(x=x, y=y, e=e, w=w, s=s, **dict(layer.named_parameters()))",
    ]
    if rng.random() < 0.1:  # what a node without edges holds must reach nothing
        used = f"edge_index[{int(flipped)}]" if bipartite else "edge_index"
        lines += [f"x.data[~torch.isin(torch.arange(S), {used})] = torch.{rng.choice(['nan', 'inf'])}"]
    return lines


def _forward_pass(rng, setting, code):
    given = {name: name for name in "xyew"}
    if rng.random() < 0.25:
        given |= {name: f"hooked({name}, '{name}', note)" for name in rng.sample("xyew", 3)}
    features, kinds = "{x}", "n"
    if setting.bipartite:
        features, kinds = ("({y}, {x})", "n[::-1]") if setting.flipped else ("({x}, {y})", "n")
    call = f"layer(edge_index, x={features}, n={kinds}, e={{e}}, s=s, u=fresh(), w={{w}}, k=k, t=t, m=m, h=h)"
    call = call.format(**given)
    if setting.checkpointed and "self.run" not in code:
        call = f"checkpoint(lambda x, y, e, w: {call}, x, y, e, w, use_reentrant={_sort_of_checkpoint(rng)})"
    lines = [f"outs = listed({call})"]
    if rng.random() < 0.05:
        lines = ["with torch.no_grad():", *_block(lines, 1)]
    if rng.random() < 0.2:
        # These backward passes would read the new mode, or the new statistics.
        if rng.random() < 0.3 and not re.search(r"self\.norm|self\.block|checkpoint", code + call):
            lines += ["layer.train(not layer.training)"]
        lines += [f"outs += listed({call})"]
    return [
        *lines,
        "kept = layer.kept + [layer.last] * (layer.last is not None)",
        "for name, values in dict(out=outs, kept=kept, u=given, calls=[layer.calls], buffer=layer.buffers()).items():",
        "    for value in values:",
        "        note(name, value)",
        "for name, value in inputs.items():",
        "    note(name, value)",
    ]


def _changes(rng, setting, code):
    """Writes to the inputs, between the passes."""
    own = [f"layer.{name}" for name in CHANGED if f"self.{name.split('.')[0]}" in code]
    targets = rng.sample(["x", "x", "y", "e", "w", "s", "given[0]", *own, *own], 2)
    lines = [rng.choice(_lines(CHANGES)).format(target) for target in targets]
    integers = (
        "k.data.clamp_(max=1)",
        "m.data.fill_(True)",
        "t += 1",
        "n[0].zero_()" if setting.bipartite else "n.zero_()",
    )
    return ["if change:", *_block(lines + [each for each in integers if rng.random() < 0.2], 1)]


def _backward_pass(rng, setting, code):
    """`code` is all the source so far."""
    lines = []
    if rng.random() < 0.1 and not setting.outputs_share_history:
        lines += [f"outs[0].{rng.choice(['mul_(2)', 'add_(1)'])}"]
    uses = ["retain", "loss", "both"] if "use_reentrant=True" in code else ["retain", "loss", "both", "grad"]
    use = (
        rng.choice(uses)
        if re.search(r"self\.kept(\.| \+)|self\.last = [^N]", code.replace("self.calls, self.last", ""))
        else ""
    )
    if setting.outputs_share_history:
        lines, use = [*lines, "kept += outs"], rng.choice(["retain", *uses])
    lines += ["kept = [each for each in kept if each.requires_grad]"]
    if use in ("retain", "both"):
        lines += ["for each in kept:", "    each.retain_grad()"]
    losses = rng.choice(["one sum", "one sum", "a pass each", "a pass each", "one output"])
    if losses == "a pass each":
        lines += [
            "for out in outs[:-1]:",
            "    if out.requires_grad:",
            f"        weighed(out).backward(retain_graph={setting.outputs_share_history or bool(use)})",
            "    for name, value in inputs.items():",
            "        note(f'{name}.grad', value.grad)",
            "loss = weighed(outs[-1])",
        ]
    elif losses == "one output":
        lines += [f"loss = weighed(outs[{rng.choice([0, -1])}])"]
    else:
        lines += ["loss = sum(map(weighed, outs))"]
    if use in ("loss", "both"):
        lines += ["loss = loss + sum(weighed(each.sin()) for each in kept)"]
    if use == "grad":
        lines += [
            "if kept and loss.requires_grad:",
            "    for grad in torch.autograd.grad(loss, kept, retain_graph=True, allow_unused=True):",
            "        note('gradient by kept', grad)",
        ]
    # Second derivatives go through a narrowing cast as sums, whose rounding depends on their order.
    is_plain = not use and not re.search("hook|retain_grad|checkpoint|0.785398", code)
    if setting.precise and is_plain and rng.random() < 0.12:
        lines += [
            "if x.requires_grad and loss.requires_grad:",
            "    (slope,) = torch.autograd.grad(loss, x, create_graph=True, allow_unused=True)",
            "    loss = loss if slope is None else loss + weighed(slope.sin())",
        ]
    lines += ["if loss.requires_grad:", "    loss.backward()"]
    lines += ["for name, value in inputs.items():", "    note(f'{name}.grad', value.grad)"]
    if use in ("retain", "both"):
        lines += ["for each in kept:", "    note('kept.grad', each.grad)"]
    return [*lines, "for value in layer.buffers():", "    note('buffer', value)"]


def _experiment(rng, dtypes, setting, code):
    lines = _inputs(rng, dtypes, setting)
    exports = rng.random() < 0.15 or "self.shared" in code
    if exports:
        lines += ["views = [(each, exported(each)) for each in [*inputs.values(), *layer.buffers()] if each.numel()]"]
    lines += [*_forward_pass(rng, setting, code), "yield"]
    if rng.random() < 0.3 and not setting.checkpointed:
        lines += _changes(rng, setting, code)
    lines += _backward_pass(rng, setting, "\n".join([code, *lines]))
    if exports:
        lines += [
            "for each, view in views:",
            "    each.data.mul_(1)",
            "    note('has kept its address', each.data_ptr() == view.ctypes.data)",
        ]
    elif rng.random() < 0.2 and "numpy" not in "".join(lines):  # NumPy's views forbid a resize
        lines += [
            "yield",
            "for each in (x, e, w, s, k, edge_index):",
            "    note('resized', each.requires_grad_(False).resize_(2 * each.numel() + 1).fill_(1))",
        ]
    return lines


def _imports(source):
    lines = []
    for statement, names in IMPORTS.items():
        if used := [name for name in names.split() if re.search(rf"(?<![.\w']){name}\b", source)]:
            lines.append(f"{statement} {', '.join(used)}")
    return lines


def random_case(seed):
    return build_case(seed, _methods)


def build_case(seed, write_methods):
    rng = random.Random(seed)
    kind = rng.choices(["float64", "float32", "bfloat16", "mixed"], [14, 2, 1, 3])[0]
    dtypes = [rng.choice(["float64", "float32", "float32", "bfloat16"]) if kind == "mixed" else kind for _ in range(4)]
    width = rng.choice([2, 4, 4, 4, 6, 18])
    # Equal sizes invite taking one axis for another: nodes, edges, widths, and edges with or without their loops.
    equal = [(6, 6), (width, width), (width, 9), (5, width), (2, 2), (3, 6), (6, 3)]
    sources, edges = rng.choice([(5, 9), (5, 9), (5, 9), (4, 13), (4, 13), (3, 7), (7, 3), (3, 1), (1, 2), *equal])
    edges *= rng.random() > 0.04
    bipartite, flipped, checkpointed = rng.random() < 0.25, rng.random() < 0.1, rng.random() < 0.1
    setting = Setting(kind == "float64", kind == "mixed", bipartite, flipped, checkpointed)
    targets = rng.choice([1, 3, max(edges, 1), sources, width, sources + edges]) if bipartite else sources
    base, arguments, methods = write_methods(rng, setting)
    code = "\n".join(methods)
    hooks = [hook for hook in _lines(HOOKS) if re.match(r"self\.\w+", hook)[0] in code and rng.random() < 0.25]
    hooks += [rng.choice(_lines(HOOKS))] * (rng.random() < 0.04 and base == "Base")
    if checkpointed or "checkpoint" in code:  # how often a forward hook runs again is left open by torch
        hooks = [hook for hook in hooks if hook.startswith("self.gain")]
    code = "\n".join([code, *hooks])
    setup = [
        f"super().__init__({arguments})",
        "self.note, self.kept, self.calls, self.last = note, [], 1, None",
        *(f"self.{name} = {made}" for name, made in MODULES.items() if f"self.{name}" in code),
        "self.to(T)",
        *hooks,
    ]
    experiment = [f"torch.default_generator.manual_seed({seed})", *_experiment(rng, dtypes, setting, code)]
    lines = [
        f"S, N, E, F, D, T = {sources}, {targets}, {edges}, {width}, {width // 2}, {dtypes[3]}",
        f"class Layer({base}):",
        *_block(["def __init__(self, note):", *_block(setup, 1)], 1),
        *_block(methods, 1),
        "def experiment(convert, note, change):",
        *_block(experiment, 1),
    ]
    source = "\n".join(lines)
    return Case(f"seed {seed}", "\n".join([*_imports(source), "", source]))
