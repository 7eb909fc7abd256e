"""Embedding, Rerank, Score and TokenClassify: their messages to and from `common.tasks`.

This needs the whole core, so the servicer imports it only once it has a model.
"""

import asyncio

from ....common.errors import InvalidRequest
from ....common.pipeline.model import Model
from ....common.tasks import embedding, entities, rerank, score
from ...grpc.floats import merge_floats
from .. import backend_pb2 as pb


async def answer_embedding(model: Model, options: pb.PredictOptions) -> pb.EmbeddingResult:
    if options.Embeddings and options.EmbeddingTokens:
        raise InvalidRequest("both Embeddings and EmbeddingTokens are set; send text or ids")
    per_token = model.config.options.pooling == "none"
    input = list(options.EmbeddingTokens) or options.Embeddings
    result = await embedding.embed(model, input, per_token=per_token)
    reply = pb.EmbeddingResult(
        tokens=result.vectors.shape[0] if per_token else 1,
        dim=result.vectors.shape[-1],
        prompt_tokens=result.num_tokens,
        layout=pb.EMBEDDING_LAYOUT_PER_TOKEN if per_token else pb.EMBEDDING_LAYOUT_FINAL,
    )
    merge_floats(reply, "embeddings", result.vectors)
    return reply


async def answer_rerank(model: Model, request: pb.RerankRequest) -> pb.RerankResult:
    documents = request.documents
    ranking = await rerank.rerank(model, request.query, documents, request.top_n)
    num_tokens = min(ranking.num_tokens, 2**31 - 1)
    results = (
        pb.DocumentResult(index=r.index, text=documents[r.index], relevance_score=r.score)
        for r in ranking.results
    )
    usage = pb.Usage(total_tokens=num_tokens, prompt_tokens=num_tokens)
    return await asyncio.to_thread(pb.RerankResult, usage=usage, results=results)


async def answer_score(model: Model, request: pb.ScoreRequest) -> pb.ScoreResponse:
    def write(result: score.Score) -> pb.CandidateScore:
        return pb.CandidateScore(
            log_prob=result.logprob,
            length_normalized_log_prob=result.mean_logprob if request.length_normalize else 0,
            num_tokens=len(result.tokens),
            tokens=[
                pb.TokenLogProb(token=model.tokenizer.token_text(t.token_id), log_prob=t.logprob)
                for t in (result.tokens if request.include_token_logprobs else ())
            ],
        )

    scores = await score.score(model, request.prompt, request.candidates)
    return await asyncio.to_thread(pb.ScoreResponse, candidates=map(write, scores))


async def answer_token_classify(
    model: Model, request: pb.TokenClassifyRequest
) -> pb.TokenClassifyResponse:
    found = (
        pb.TokenClassifyEntity(
            entity_group=e.group, start=e.start, end=e.end, score=e.score, text=e.text
        )
        for e in await entities.find_entities(model, request.text, request.threshold)
    )
    return await asyncio.to_thread(pb.TokenClassifyResponse, entities=found)
