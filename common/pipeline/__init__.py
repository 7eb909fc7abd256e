"""One request, in order: admit (model), validate, prompt, plan, decode."""
