""".ci/lint has mypy check this, where an `ignore` that hides no error is an error itself."""

import spanstep


def mistakes(opt: spanstep.Optimizer) -> None:
    spanstep.Optimizer(max_grad_norm=1.0, threads=2)
    spanstep.Optimizer(max_norm=1.0)  # type: ignore[call-arg]
    opt.add_group(spanstep.AdamW(), state_dtype="bf16")
    opt.add_group(spanstep.AdamW(), state_dtype="f16")  # type: ignore[arg-type]
    opt.add(0, "w", None, fanout=-1)  # type: ignore[call-arg]
    opt.load("run", weight=True)  # type: ignore[call-arg]
    spanstep.schedule("cosine", total_steps=0.5)  # type: ignore[arg-type]
    spanstep.KvCache(kv_heads=1, head_dim=8, bits=4)  # type: ignore[call-arg]
    spanstep.Lut(fit="best")  # type: ignore[arg-type]
    spanstep.jax.optimizer(spanstep.Muon(), clip=1.0)  # type: ignore[call-arg]
    spanstep.torch.Optimizer([], spanstep.Muon(), lr=1.0)  # type: ignore[call-arg]
