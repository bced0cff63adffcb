"""A recurrent translator with packed sequences, additive attention and beam search."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

PAD, SOS, WORDS = 0, 1, 9
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def collate(pairs):
    sources, targets = zip(*pairs, strict=True)
    return pad_sequence(sources, padding_value=PAD), [len(each) for each in sources], pad_sequence(targets)


class Translator(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, width, padding_idx=PAD)
        self.encoder = nn.GRU(width, width, bidirectional=True)
        self.bridge = nn.RNN(2 * width, width, nonlinearity="relu")
        self.decoder = nn.LSTMCell(3 * width, width)
        self.attn, self.v = nn.Linear(3 * width, width), nn.Parameter(torch.FloatTensor(width))
        self.out = nn.Bilinear(width, 2 * width, WORDS)
        self.v.data.uniform_(-0.5, 0.5)

    def encode(self, source, lengths):
        packed, _ = self.encoder(pack_padded_sequence(self.embedding(source), lengths, enforce_sorted=False))
        memory, _ = pad_packed_sequence(packed)
        hidden = self.bridge(memory)[1].squeeze(0)
        return memory.transpose(0, 1), (source != PAD).t(), (hidden, torch.zeros_like(hidden))

    def decode(self, token, memory, mask, state):
        energy = torch.tanh(self.attn(torch.cat((state[0].unsqueeze(1).repeat(1, memory.size(1), 1), memory), 2)))
        scores = energy @ self.v
        scores[~mask] = -float("inf")
        context = F.softmax(scores, dim=1).unsqueeze(1).bmm(memory).squeeze(1)
        state = self.decoder(torch.cat([self.embedding(token), context], 1), state)
        return F.log_softmax(self.out(state[0], context), dim=-1), state

    def forward(self, source, lengths, target):
        memory, mask, state = self.encode(source, lengths)
        outputs = torch.zeros(*target.shape, WORDS).to(device)
        token = target.new_full((target.shape[1],), SOS)
        for t in range(len(target)):
            outputs[t], state = self.decode(token, memory, mask, state)
            token = target[t] if t % 2 else outputs[t].topk(1)[1].squeeze(-1).detach()
        return outputs

    @torch.no_grad
    def beam_search(self, source, beams=3):
        memory, mask, state = self.encode(source.unsqueeze(1).tile(1, beams), [len(source)] * beams)
        texts, scores = torch.LongTensor([[SOS]] * beams).to(device), torch.full((beams,), -1e9, device=device)
        scores[0] = 0
        for _ in range(3):
            log_probs, state = self.decode(texts[:, -1], memory, mask, state)
            scores, best = (scores[:, None] + log_probs).view(-1).topk(beams, 0, True, True)
            parents = torch.div(best, WORDS, rounding_mode="trunc")
            texts = torch.hstack([texts[parents], best.fmod(WORDS).unsqueeze_(1)])
            state = tuple(each.index_select(0, parents) for each in state)
        return texts, scores


def build():
    return Translator()


def run(model):
    model, rng, log = model.to(device), np.random.default_rng(0), []
    sentences = [torch.tensor(rng.integers(2, WORDS, size), dtype=torch.long) for size in (3, 5, 2, 4, 1, 4)]
    loader = torch.utils.data.DataLoader([(s, s.flip(dims=[0])) for s in sentences], batch_size=3, collate_fn=collate)
    optimizer = optim.AdamW(filter(lambda p: p.requires_grad, model.parameters()), eps=1e-4)
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.05, epochs=2, steps_per_epoch=len(loader))
    for source, lengths, target in [*loader] * 2:
        outputs = model(source.to(device), lengths, target.to(device))
        loss = nn.NLLLoss(ignore_index=PAD)(outputs.view(-1, WORDS), target.to(device).view(-1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        log.append(loss.item())
    return [*log, *model.beam_search(sentences[1].to(device))]
