"""A decoder in the style of transformers' modelling files, with routed experts, a cache and a nucleus filter."""

import math

import torch
import torch.nn.functional as F
from torch import nn

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def rotate_half(x: torch.Tensor) -> torch.Tensor:
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def causal_mask(attention_mask: torch.LongTensor, length: int, dtype: torch.dtype) -> torch.FloatTensor:
    lowest, total = torch.finfo(dtype).min, attention_mask.shape[-1]
    mask = torch.full((length, total), fill_value=lowest, dtype=dtype, device=attention_mask.device)
    mask *= torch.arange(total, device=mask.device) > torch.arange(total - length, total, device=mask.device)[:, None]
    mask = mask[None, None, :, :].expand(attention_mask.shape[0], 1, -1, -1).clone()
    mask[..., :total] = mask[..., :total].masked_fill(mask + attention_mask[:, None, None, :] == 0, lowest)
    return mask


class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Linear(width, 3, bias=False)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.GELU("tanh")) for _ in range(3))

    def forward(self, hidden_states):
        flat = hidden_states.view(-1, hidden_states.shape[-1])
        weights, selected = torch.topk(F.softmax(self.gate(flat), dim=1, dtype=torch.float), 2, dim=-1)
        weights /= weights.sum(dim=-1, keepdim=True)
        final = torch.zeros(flat.shape, dtype=flat.dtype, device=flat.device)
        for expert, mask in zip(self.experts, F.one_hot(selected, num_classes=3).permute(2, 1, 0), strict=True):
            slot, token = torch.where(mask)
            final.index_add_(
                0, token, expert(flat[None, token].reshape(-1, flat.shape[-1])) * weights[token, slot, None]
            )
        return final.reshape(hidden_states.shape)


class Decoder(nn.Module):
    def __init__(self, words=11, width=8):
        super().__init__()
        self.embed_tokens, self.norm = nn.Embedding(words, width), nn.RMSNorm(width, eps=1e-6)
        self.q_proj, self.kv_proj = nn.Linear(width, width), nn.Linear(width, width, dtype=torch.float32)
        self.mlp, self.lm_head = Experts(width), nn.Linear(width, words, bias=False)
        self.scale = nn.Parameter(torch.ones([]) * math.log(2))
        self.register_buffer("inv_freq", 1.0 / 100 ** (torch.arange(0, 4, 2, dtype=torch.int64).float() / 4), False)
        self.lm_head.weight = self.embed_tokens.weight

    def forward(self, input_ids, attention_mask, past=None):
        positions = attention_mask.long().cumsum(-1) - 1
        positions = positions.masked_fill_(attention_mask == 0, 1)[:, -input_ids.shape[1] :]
        with torch.autocast(device_type=input_ids.device.type, enabled=False):
            angles = (self.inv_freq[None, :, None] @ positions[:, None, :].float()).transpose(1, 2).repeat(1, 1, 2)
        hidden = self.embed_tokens(input_ids) * torch.tensor(0.5, dtype=torch.float64)
        q, kv = (
            f(self.norm(hidden)).view(*hidden.size()[:-1], 2, 4).transpose(1, 2) for f in (self.q_proj, self.kv_proj)
        )
        q, k = (x * angles.cos()[:, None] + rotate_half(x) * angles.sin()[:, None] for x in (q, kv[:, :1]))
        k, v = (
            (k, kv[:, 1:])
            if past is None
            else (torch.cat(pair, dim=2) for pair in zip(past, (k, kv[:, 1:]), strict=True))
        )
        attended = F.scaled_dot_product_attention(q, k, v, causal_mask(attention_mask, q.size(2), q.dtype))
        hidden = hidden + attended.transpose(1, 2).flatten(2) * attention_mask[:, -q.size(2) :, None]
        return self.lm_head(hidden + self.mlp(hidden)) * self.scale.exp(), (k, v)


def nucleus(scores, top_p=0.8):
    sorted_logits, sorted_indices = torch.sort(scores, descending=True)
    remove = sorted_logits.softmax(dim=-1).cumsum(dim=-1) > top_p
    remove[..., 1:] = remove[..., :-1].clone()
    remove[..., 0] = 0
    return scores.masked_fill(remove.scatter(1, sorted_indices, remove), -math.inf)


def build():
    return Decoder()


def run(model):
    model, log, seen = model.to(device), [], {}
    ids = torch.tensor([[0, 0, 3, 7, 1], [5, 2, 9, 4, 4]], device=device)
    mask, labels = ids.ne(0).int(), ids.clone()
    labels[ids == 0] = -100
    handles = [
        model.mlp.register_forward_hook(lambda module, args, output: seen.update(output=output.detach())),
        model.mlp.register_full_backward_hook(
            lambda module, inputs, outputs: seen.update(inputs=inputs[0], outputs=outputs[0])
        ),
        model.embed_tokens.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1)),
    ]
    optimizer = torch.optim.SGD([{"params": model.parameters(), "weight_decay": 0.01}], lr=0.1)
    for _ in range(3):
        logits = model(ids, mask)[0][..., :-1, :].contiguous()
        loss = nn.CrossEntropyLoss(label_smoothing=0.1)(logits.view(-1, 11), labels[..., 1:].contiguous().view(-1))
        loss.backward()
        optimizer.step()
        model.zero_grad()
        log += [loss.item(), *seen.values()]
    for handle in handles:
        handle.remove()
    past, fresh = None, ids
    with torch.no_grad():
        for _ in range(3):
            logits, past = model(fresh, mask, past)
            repeated = torch.gather(logits[:, -1], 1, ids)
            scores = nucleus(logits[:, -1].scatter(1, ids, torch.where(repeated < 0, repeated * 9, repeated / 9)))
            fresh = torch.argmax(scores, dim=-1, keepdim=True)
            ids, mask = torch.cat([ids, fresh], dim=-1), torch.cat([mask, mask.new_ones((2, 1))], dim=-1)
    return [*log, ids, scores, torch.isin(ids, torch.tensor([3, 4], device=device))]
