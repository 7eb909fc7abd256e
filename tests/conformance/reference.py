"""What transformers itself answers, in float32: the right answer for every engine."""

from tests.checkpoints import fetch, reference_tokenizer


class Reference:
    def __init__(self, model):
        import torch
        from transformers import AutoModelForCausalLM

        self.tokenizer = reference_tokenizer(fetch(model))
        self.model = AutoModelForCausalLM.from_pretrained(fetch(model), dtype=torch.float32)
        self.model.requires_grad_(False)

    def encode(self, text):
        return self.tokenizer.encode(text)

    def encode_chat(self, question):
        messages = [{"role": "user", "content": question}]
        text = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, token_ids):
        return self.tokenizer.decode(token_ids, skip_special_tokens=True)

    def generate(self, token_ids, count, **arguments):
        import torch

        prompt = torch.tensor([token_ids])
        output = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=count,
            do_sample=False,
            **arguments,
        )
        return output[0, len(token_ids) :].tolist()

    def logits(self, prompt_ids, output_ids):
        """The row from which each of `output_ids` was chosen."""
        import torch

        logits = self.model(torch.tensor([prompt_ids + output_ids])).logits[0]
        return logits[len(prompt_ids) - 1 : -1]
