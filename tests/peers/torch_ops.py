"""The functions of `rustingbrain.ops` in PyTorch, for the tests and the benchmark."""

import torch
from torch.nn import functional as F

exp, log, sqrt, tanh, sigmoid, where = torch.exp, torch.log, torch.sqrt, torch.tanh, torch.sigmoid, torch.where
log_sigmoid, relu, gelu, softmax, log_softmax = F.logsigmoid, F.relu, F.gelu, F.softmax, F.log_softmax
dense, concatenate = F.linear, torch.cat


def constant(x):
    return torch.tensor(x.copy())


def rms_norm(x, gain, eps=1e-5):
    return F.rms_norm(x, gain.shape, gain, eps)


def swiglu(gate, up):
    return F.silu(gate) * up


def rope_angles(seq_len, head_dim, base, dtype):
    angles = torch.arange(seq_len)[:, None, None] * base ** (-torch.arange(0, head_dim, 2).double() / head_dim)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotated(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rope(x, base=10000.0):
    return rotated(x, *rope_angles(x.shape[-3], x.shape[-1], base, x.dtype))


def attention(q, k, v, window=None):
    options = dict(is_causal=True)
    if window:
        distance = torch.arange(q.shape[-3])[:, None] - torch.arange(q.shape[-3])
        options = dict(attn_mask=(distance >= 0) & (distance < window))
    heads_first = (x.transpose(-3, -2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, enable_gqa=True, **options).transpose(-3, -2)


def route(logits, k):
    gates, experts = logits.softmax(-1).topk(k)
    return gates / gates.sum(-1, keepdim=True) if k > 1 else gates, experts


def moe(x, router, gate_up, down, k):
    rows = x.reshape(-1, x.shape[-1])
    gates, experts = route(F.linear(rows, router), k)
    order = experts.flatten().argsort(stable=True)
    counts = torch.bincount(experts.flatten(), minlength=len(router)).tolist()
    parts = zip(rows[order // k].split(counts), gate_up.unbind(), down.unbind(), strict=True)
    y = torch.cat([F.linear(swiglu(*F.linear(part, first).chunk(2, -1)), second) for part, first, second in parts])
    return (y[order.argsort()].view(*gates.shape, -1) * gates[..., None]).sum(-2).reshape(x.shape)


def cross_entropy(logits, targets):
    targets = torch.as_tensor(targets)
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), targets.flatten(), reduction="none").view_as(targets)
