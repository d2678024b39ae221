"""Distillation: a small model learns a larger one's distribution over each next token.

python examples/extending/distil.py TEACHER TEXT
"""

import sys

import rustingbrain as rb
from rustingbrain import ops


def distil(teacher, text, steps=500, **settings):
    config = rb.LmConfig(teacher.config.vocab_size, d_model=48, n_layers=1, n_heads=2, max_seq_len=32)
    student = rb.TransformerLm(config, teacher.backend)
    student.tokenizer = teacher.tokenizer

    def divergence(model, inputs, targets):
        """KL(teacher, student), as the mean over a sequence. A model that is not being trained gives constants."""
        theirs, ours = ops.log_softmax(teacher.logits(inputs)), ops.log_softmax(model.logits(inputs))
        return (ops.exp(theirs) * (theirs - ours)).sum(axis=-1).mean(axis=1)

    return student, student.fit(text, steps, loss=divergence, **settings)


if __name__ == "__main__":
    student, history = distil(rb.load(sys.argv[1]), sys.argv[2], out="student", overwrite=True)
    print(f"The divergence fell from {history.losses[0]:.2f} to {history.val_loss:.2f} nats a token.")
