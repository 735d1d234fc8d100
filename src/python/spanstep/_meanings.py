"""What `help` and the stubs say of each option. write_stubs.py runs this file by itself."""

import textwrap
from typing import Any

# By "Class.option" where a class differs from the others.
MEANINGS = {
    "lr": "The learning rate. In spanstep.jax it may be an optax schedule, or traced.",
    "weight_decay": "Each step shrinks the weights by lr times this.",
    "maximize": "Steps uphill.",
    "average_decay": "Keeps a moving average of the weights with this decay, for `average`.",
    "beta1": "The decay of the gradient's running mean.",
    "beta2": "The decay of the running mean of its square.",
    "betas": "The decays of the running means of the gradient and of its square.",
    "eps": "Keeps the divisor from zero.",
    "epsilon": "Keeps the divisor from zero.",
    "momentum": "The decay of the momentum.",
    "nesterov": "The momentum looks one step ahead.",
    "eps_mode": "Adds eps to the bias-corrected root, as PyTorch does, or to the raw one.",
    "decay_mode": "Decays by lr, or by the bias-corrected step size, or through the gradient (L2).",
    "bias_correction": "Makes up for the moments' start at zero.",
    "amsgrad": "Divides by the largest second moment so far.",
    "method": "auto is direct, the fastest, unless an option of newton_schulz is given.",
    "poles": "Of the direct method: 1 is faster than 2, and lifts small singular values less.",
    "ns_steps": "How many Newton-Schulz steps orthogonalize the update.",
    "head_splits": "Cuts the rows into this many equal matrices, such as attention heads.",
    "arithmetic": "Of the products. auto is i16 where that is faster; bf16 mimics the original.",
    "scale": "The update's size by the matrix's shape. With match_rms, AdamW's lr carries over.",
    "coefficients": "Of the Newton-Schulz steps: a preset, or a list of [a, b, c].",
    "row_norm_beta": "NorMuon: evens out the rows by a mean of their squares with this decay.",
    "cautious_decay": "Decays only the weights that the update also moves toward zero.",
    "normalization": "The norm that the matrix is first divided by. schatten4 saves about a step.",
    "tile_size": "The side of the tiles that are orthogonalized. It should divide both sides.",
    "beta": "The decay of the stored mean of the gradient.",
    "row_blend": "How far each row turns toward its first moment. 0 is AdamW.",
    "row_blend_warmup_steps": "The steps over which row_blend rises from 0.",
    "buffer_capacity": "How many past moments are kept.",
    "decay_lambda": "Multiplies the priorities of the kept moments at every step.",
    "dampening": "The momentum takes 1 minus this of each gradient.",
    "beta2_decay": "The second moment's decay at step t is 1 minus t to this power.",
    "eps1": "The least root of a second moment. None is the epsilon of the type.",
    "eps2": "The least RMS of the weights that a step is relative to.",
    "d": "The direction's RMS is clipped to this.",
    "centered": "Divides by the gradient's standard deviation instead of its RMS.",
    "eps_in_sqrt": "Adds eps under the root, as optax and TensorFlow do.",
    "lr_decay": "At step t, lr is divided by 1 + (t - 1) times this.",
    "initial_accumulator_value": "Where the sum of squares starts.",
    "beta3": "The decay of the slow momentum.",
    "lr_muon": "The learning rate of the matrices.",
    "lr_rmnp": "The learning rate of the matrices.",
    "lr_adam": "The learning rate of the partner.",
    "adam_weight_decay": "The partner's weight decay, if it is not weight_decay.",
    "adamw_decay": "The partner decays by lr_adam, not by its bias-corrected step size.",
    "Muon.ns_steps": "Chooses the Newton-Schulz iteration, with so many steps. Its authors take 5.",
    "Adafactor.lr": "The step over the weights' RMS is the lesser of this and 1 / sqrt(t).",
    "AdamCM.arithmetic": "bf16 rounds wherever the original does.",
    "AdEMAMix.alpha": "The weight of the slow momentum.",
    "AdEMAMix.warmup_steps": "The steps over which alpha and beta3 rise.",
    "Lion.beta1": "The momentum's share in the blend whose sign is taken.",
    "Lion.beta2": "The decay of the momentum.",
    "RmsProp.alpha": "The decay of the running mean of the gradient's square.",
    "ScheduleFreeAdamW.beta1": "The average's share in the weights at which gradients are taken.",
    "ScheduleFreeAdamW.warmup_steps": "The steps over which lr rises from 0.",
}
for _coupled in "Sgd", "RmsProp", "Adagrad":
    MEANINGS[f"{_coupled}.weight_decay"] = "L2: this times the weights joins the gradient."
for _blended in "Rmnp", "RMNPGrouped":
    MEANINGS[f"{_blended}.momentum"] = "The stored mean's share in its blend with the gradient."


def docstring(entry: dict[str, Any]) -> str:
    """For an entry of the library's option tables."""
    lines = [f"The options of {entry['name']}; docs/optimizers.md has the formulas.", ""]
    for name, kind, default in entry["options"]:
        meaning = MEANINGS.get(f"{entry['class']}.{name}", MEANINGS.get(name, ""))
        lines += [f"{name}: {kind} = {default!r}", textwrap.indent(meaning, "    ")]
    return "\n".join(lines)
