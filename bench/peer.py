"""The same model and step in PyTorch, written for speed: fused QKV and gate/up, SDPA, fused AdamW."""

import torch
import torch._functorch.config
from torch import nn
from torch.nn import functional as F

from rustingbrain.models.transformer import rope_inv_freq
from rustingbrain.nn.attention import rope_table

# Compile the backward with the forward, so that filling the cache takes no whole step.
torch._functorch.config.force_non_lazy_backward_lowering = True

uncompiled_grouped_mm = torch.compiler.disable(F.grouped_mm)  # the compiler takes it in bfloat16 only


def swiglu(gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


class HeadNorm(nn.RMSNorm):
    """The fused kernel wants its gain in the input's type."""

    def forward(self, x):
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads = config.heads
        self.qkv = nn.Linear(config.d_model, self.heads.width, bias=config.qkv_bias)
        self.out = nn.Linear(self.heads.q_width, config.d_model, bias=False)
        self.q_norm, self.k_norm = (
            HeadNorm(self.heads.head_dim, config.norm_eps) if config.qk_norm else nn.Identity() for _ in range(2)
        )

    def forward(self, x, table):
        heads, qkv = self.heads, self.qkv(x)
        cos, sin = table.to(qkv.dtype).chunk(2, dim=-1)

        def rotated(x):
            a, b = x.chunk(2, dim=-1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

        parts = qkv.split([heads.q_width, heads.kv_width, heads.kv_width], dim=-1)
        q, k, v = (part.unflatten(-1, (-1, heads.head_dim)).transpose(1, 2) for part in parts)
        q, k = self.q_norm(q), self.k_norm(k)
        y = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=heads.group > 1)
        return self.out(y.transpose(1, 2).flatten(2))


class SwiGlu(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate_up = nn.Linear(config.d_model, 2 * config.hidden, bias=False)
        self.down = nn.Linear(config.hidden, config.d_model, bias=False)

    def forward(self, x):
        return self.down(swiglu(self.gate_up(x))), 0.0


class Experts(nn.Module):
    """Tokens sorted by expert, then grouped matrix products."""

    def __init__(self, config):
        super().__init__()
        self.config, n, hidden = config, config.n_experts, config.expert_hidden
        self.router = nn.Parameter(torch.empty(n, config.d_model))
        self.gate_up = nn.Parameter(torch.empty(n, 2 * hidden, config.d_model))
        self.down = nn.Parameter(torch.empty(n, config.d_model, hidden))

    def forward(self, x):
        config, k = self.config, self.config.experts_per_token
        logits = F.linear(x, self.router)
        x, logits = x.to(logits.dtype).flatten(0, 1), logits.float()
        probabilities = logits.softmax(-1)
        gates, experts = probabilities.topk(k, dim=-1)
        if config.renormalises:
            gates = gates / gates.sum(-1, keepdim=True)
        counts = (experts.flatten(1)[..., None] == torch.arange(config.n_experts, device=x.device)).sum(1)
        balance = (counts / experts[0].numel() * probabilities.mean(1)).sum(-1).mean() * config.n_experts
        loss = config.balance_loss * balance + config.router_z_loss * logits.logsumexp(-1).square().mean()

        order = experts.flatten().argsort(stable=True)
        y = self.products(x[order // k], counts.sum(0))
        y = (y[order.argsort()].view(*gates.shape, -1) * gates[..., None].to(y.dtype)).sum(-2)
        return y, loss

    def products(self, rows, counts):
        if rows.shape[1] % 8 or self.config.expert_hidden % 8:  # grouped_mm needs strides of 16 bytes
            return torch.compiler.disable(self.one_by_one)(rows, counts)
        product = F.grouped_mm if rows.dtype == torch.bfloat16 else uncompiled_grouped_mm
        ends = counts.cumsum(0).int()
        hidden = swiglu(product(rows, self.gate_up.to(rows.dtype).mT, offs=ends))
        return product(hidden, self.down.to(rows.dtype).mT, offs=ends)

    def one_by_one(self, rows, counts):
        parts = zip(rows.split(counts.tolist()), self.gate_up.unbind(), self.down.unbind(), strict=True)
        return torch.cat([F.linear(swiglu(F.linear(part, gate_up)), down) for part, gate_up, down in parts])


class Block(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.d_model, config.norm_eps)
        self.attention = Attention(config)
        self.ffn_norm = nn.RMSNorm(config.d_model, config.norm_eps)
        self.ffn = Experts(config) if config.has_experts(layer) else SwiGlu(config)

    def forward(self, x, table):
        x = x + self.attention(self.attention_norm(x), table)
        y, loss = self.ffn(self.ffn_norm(x))
        return x + y, loss


class Lm(nn.Module):
    """Its parameters have rustingbrain's names, so a state dict moves between the two."""

    def __init__(self, config):
        super().__init__()
        self.embedding = nn.Embedding(config.vocab_size, config.d_model)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.n_layers))
        self.norm = nn.RMSNorm(config.d_model, config.norm_eps)
        table = rope_table(rope_inv_freq(config), config.max_seq_len)
        self.register_buffer("table", torch.tensor(table).float(), persistent=False)
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)

    def logits(self, inputs):
        x, router_loss = self.embedding(inputs), 0.0
        for layer in self.layers:
            x, loss = layer(x, self.table[: inputs.shape[1]])
            router_loss = router_loss + loss
        return F.linear(self.norm(x), self.embedding.weight), router_loss

    def forward(self, inputs, targets):
        logits, router_loss = self.logits(inputs)
        loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
        return loss + router_loss, loss


class Trainer:
    """The counterpart of rb.Trainer with rb.AdamW.

    The modes are "eager", "compiled", "reduce-overhead" and "captured": the compiled step, clipping and optimiser
    included, as one CUDA graph. On the CPU the last two are "compiled".
    """

    def __init__(self, config, device, precision, mode, lr, micro_batch_size=None):
        torch.manual_seed(0)
        self.device, self.mode, self.micro_batch_size = device, mode, micro_batch_size
        self.model = Lm(config).to(device)
        self.parameters = list(self.model.parameters())
        groups = [
            {"params": [p for p in self.parameters if p.ndim > 1], "weight_decay": 0.1},
            {"params": [p for p in self.parameters if p.ndim == 1], "weight_decay": 0.0},
        ]
        captured = mode == "captured" and device == "cuda"
        lr = torch.tensor(lr, device=device) if captured else lr  # so that a schedule reaches into the graph
        self.optimizer = torch.optim.AdamW(groups, lr, (0.9, 0.95), fused=True, capturable=captured)
        self.autocast = torch.autocast(device, torch.bfloat16, precision == "bfloat16", cache_enabled=mode == "eager")
        self.forward = self.model
        if mode != "eager":
            self.forward = torch.compile(self.model, mode=mode if mode == "reduce-overhead" else None, dynamic=False)
        self.graph = None
        # Gradients that lie in a CUDA graph's own memory would be overwritten by the next micro-batch.
        self.keeps_gradients = mode == "reduce-overhead" and micro_batch_size is not None
        if self.keeps_gradients:
            for parameter in self.parameters:
                parameter.grad = torch.zeros_like(parameter)

    def uploaded(self, *arrays):
        batch = [torch.from_numpy(ids) for ids in arrays]
        return batch if self.device == "cpu" else [ids.pin_memory().to(self.device, non_blocking=True) for ids in batch]

    def step(self, inputs, targets):
        batch = self.uploaded(inputs, targets)
        if self.mode != "captured" or self.device == "cpu":
            return self.run(*batch)
        if self.graph is None:
            self.capture(batch)
        for fixed, new in zip(self.batch, batch, strict=True):
            fixed.copy_(new)
        self.graph.replay()
        return self.loss

    def capture(self, batch):
        self.batch, stream = [ids.clone() for ids in batch], torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                self.run(*self.batch)
        torch.cuda.current_stream().wait_stream(stream)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.loss = self.run(*self.batch)

    def run(self, inputs, targets):
        size = self.micro_batch_size or len(inputs)
        total = 0.0
        for x, y in zip(inputs.split(size), targets.split(size), strict=True):
            if self.mode == "reduce-overhead":
                torch.compiler.cudagraph_mark_step_begin()
            with self.autocast:
                objective, loss = self.forward(x, y)
            total = total + loss.detach() * (len(x) / len(inputs))
            (objective if len(x) == len(inputs) else objective * (len(x) / len(inputs))).backward()
        nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=not self.keeps_gradients)
        return total


def release_memory(device):
    """So that the next model has the device and the peak counter to itself."""
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
