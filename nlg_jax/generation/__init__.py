"""The text API: loads models, and generates and scores strings in batches.

`TextModel.generate` validates a `GenerationRequest` (request.py) and runs it as a `GenerationJob`
(job.py). The job tokenizes the prompts (inputs.py), chooses the batch shapes (batch_plan.py),
decodes with continuous batching (scheduler.py) and builds the results (outputs.py).
"""
