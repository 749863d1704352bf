"""FRec's equations 1 to 13, written out for one history and one candidate at a time, in float64."""

import torch
from torch.nn.functional import leaky_relu


class Transcription:
    """Reads a network's weights by name, and shares none of its code."""

    def __init__(self, network):
        self.settings, self.impressions = network.settings, network.sizes.impressions
        self.p = {name: p.detach().double().requires_grad_() for name, p in network.named_parameters()}

    def dense(self, name, x):
        return x @ self.p[f"{name}.weight"].T + self.p.get(f"{name}.bias", 0)

    def scalar(self, name, x):
        return self.dense(f"{name}.out", leaky_relu(self.dense(f"{name}.hidden", x), 0.2))[..., 0]

    def interests(self, x):
        a = self.dense("interests.out", self.dense("interests.hidden", x).tanh()).softmax(0)
        return x.T @ a  # (1)

    def similarity(self, x, e, h):
        length = (h.square().sum(0) + 1e-12).sqrt()
        return 1 / (1 + ((e - x) @ h).abs() / length)  # (2)

    def long_term(self, f, h):
        if not self.settings.fusion:
            return h.mean(1)
        p = p0 = torch.cat((f.new_zeros(self.settings.window - len(f), f.shape[1]), f))
        for c in range(self.settings.cross_layers):
            mixed = self.p[f"fusion.cross.layers.{c}.weight"] @ p
            p = p0 * mixed + p if self.settings.cross else leaky_relu(mixed, 0.2)  # (4)
        return h @ self.scalar("fusion.mlp", torch.cat((p.T, p0.T), 1)).softmax(0)  # (5)

    def crossed(self, f, same, clicked):
        q = q0 = torch.column_stack((f, same, clicked)) if self.impressions else f
        for c in range(self.settings.cross_layers):
            mixed = q @ self.p[f"cross.layers.{c}.weight"].T
            q = q0 * mixed + q if self.settings.cross else leaky_relu(mixed, 0.2)  # (6)
        return torch.cat((q, q0), 1)

    def convolved(self, q):
        span = self.settings.kernel_width
        for c in range(len(self.settings.channels)):
            padded = torch.cat((q.new_zeros(span - 1, q.shape[1]), q))
            filters = self.p[f"convolutions.layers.{c}.weight"]
            steps = [(padded[t : t + span].T * filters).sum((1, 2)) for t in range(len(q))]
            q = leaky_relu(torch.stack(steps), 0.2)  # (7)
        return q

    def short_term(self, x, q, s):
        (wz, wr, wh), (bz, br, bh), (uz, ur, uh) = (
            self.p[f"recurrent.{name}"].chunk(3) for name in ("w.weight", "w.bias", "u.weight")
        )
        vz, vr = (self.p["recurrent.v.weight"] * self.settings.fatigue_gates).chunk(2)
        for x_l, q_l in zip(x, self.convolved(q) if len(q) else (), strict=True):
            z = (wz @ x_l + uz @ s + vz @ q_l + bz).sigmoid()
            r = (wr @ x_l + ur @ s + vr @ q_l + br).sigmoid()
            s = (1 - z) * s + z * (wh @ x_l + uh @ (r * s) + bh).tanh()  # (8)
        return s

    def fatigue(self, q):
        return self.scalar("fatigue_mlp", q).sum() / max(len(q), 1)  # (9)

    def predictor(self, x):
        for layer in range(0, 3 * len(self.settings.hidden), 3):
            x = self.dense(f"predictor.layers.{layer}", x)
            x = (x - x.mean(0)) / (x.var(0, unbiased=False) + 1e-5).sqrt()
            x = (
                x * self.p[f"predictor.layers.{layer + 1}.weight"]
                + self.p[f"predictor.layers.{layer + 1}.bias"]
            ).relu()
        return self.dense(f"predictor.layers.{layer + 3}", x)[:, 0]

    def scores_and_loss(self, histories, candidates, replaced):
        """A history is (vectors, keys, clicked), and its candidates (vectors, keys), positive first."""
        features, fatigues, contrasts = [], [], []
        window = slice(-self.settings.window, None)
        for (x, keys, clicked), (es, own_keys), augmentations in zip(
            histories, candidates, replaced, strict=True
        ):
            marked = x + clicked[:, None] * self.p.get("click_mark", 0)
            h = self.interests(marked)
            x, marked, keys, clicked = x[window], marked[window], keys[window], clicked[window]
            for e, key in zip(es, own_keys, strict=True):
                f = self.similarity(x, e, h)
                q, long_term = self.crossed(f, keys == key, clicked), self.long_term(f, h)
                features.append(torch.cat((long_term, self.short_term(marked, q, long_term), e)))
                fatigues.append(self.fatigue(q))
                if self.impressions:
                    features[-1] = torch.cat((features[-1], fatigues[-1].tanh()[None]))
            if len(x):
                rivals = [fatigues[-len(es)]]
                for slots in augmentations[:, -len(x) :]:
                    f = self.similarity(torch.where(slots[:, None], es[0], x), es[0], h)
                    rivals.append(
                        self.fatigue(self.crossed(f, slots | (keys == own_keys[0]), clicked * ~slots))
                    )
                contrasts.append(-(-torch.stack(rivals)).log_softmax(0)[0])  # (10)
        fatigue = torch.stack(fatigues)
        scores = (self.predictor(torch.stack(features)) - fatigue.tanh()).reshape(len(histories), -1)  # (11)
        recommendation = -scores.log_softmax(1)[:, 0].mean()  # (12)
        loss = recommendation + self.settings.alpha * sum(contrasts) / len(histories)  # (13)
        return scores, loss + self.settings.anchor * fatigue.square().mean()
