"""Says what will become of each model, for `doctor` and `register`. No weights are read.

routing.py         finds the engine that LocalAI would start for each model
worker.py          starts a process in that engine's environment
model_check.py     runs the load's own code there, on one model
remote_headers.py  fetches the headers of GGUF files that are not downloaded yet
report.py          the verdict, and what else a check finds
facts.py           words what a model's settings resolve to
machine.py         words the hardware and the engines installed
printing.py        prints all of that
"""
