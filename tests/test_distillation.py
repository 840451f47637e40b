"""On-policy distillation, replayed from a run's dumps with plain Transformers."""

import json

import pytest
import torch
import transformers

import covey
import tiny
import tiny_vision
from clusters import ray_cluster  # noqa: F401
from covey import assemble
from covey.errors import UserError
from covey.recipe import load_recipe
from covey.training.memory import Placement
from replaying import OPTIMIZER, assert_replays, load, logprobs_after


def save_teacher(folder, family="llama", seed=1, **options):
    tiny.make_model(family, seed, **options).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def taught(tmp_path):
    """Two teachers, of other families than the policy's, for rows that no rule can score."""
    recipe = tiny.make_recipe(tmp_path)
    files = [tiny.write_rows(tmp_path / f"{n}.jsonl", [f"{n} 1", f"{n} 2?"], data_source=n) for n in ("sums", "words")]
    teachers = {
        "counter": {"path": save_teacher(tmp_path / "counter", "gemma2"), "data_sources": ["sums"]},
        "other": {"path": save_teacher(tmp_path / "other", "qwen3", vocab_size=112, hidden_size=16)},
    }
    return recipe | {
        "data": {"train_files": files},
        "sampling": {"n": 2, "max_response_length": 6},
        "reward": {"workers": 1},
        "distillation": {"teachers": teachers, "use_rewards": False},
        "optimizer": OPTIMIZER,
    }


def log_ratios(recipe, run, model, step, temperature=1.0):
    """For each response: the policy's log-probabilities, and how far they are above its teacher's."""
    teachers = recipe["distillation"]["teachers"]
    counter = transformers.AutoModelForCausalLM.from_pretrained(
        teachers["counter"]["path"], attn_implementation="eager"
    )
    other = load(teachers["other"]["path"])
    for line in tiny.read_lines(run / "samples" / f"{step}.jsonl"):
        ids, teacher = (line["prompt_ids"], line["response_ids"]), counter if "sums" in line["input"] else other
        ours = tiny.library_logprobs(model, *ids, temperature)
        yield ours, ours - tiny.library_logprobs(teacher, *ids).detach()


def k3_loss(recipe, run, temperature=1.0, clamp=10):
    def loss_of(model, step):
        ratios = torch.cat([ratio for _, ratio in log_ratios(recipe, run, model, step, temperature)])
        return ((-ratios).exp() - 1 + ratios).clamp(max=clamp).mean()

    return loss_of


@pytest.mark.parametrize("overrides", [[], ["system.micro_batch_tokens=1", "system.offload_reference=true"]])
def test_each_row_descends_the_kl_to_its_own_teacher(taught, overrides):
    run = covey.train(taught, overrides=[*overrides, "sampling.temperature=0.8", "distillation.clamp=1"])
    assert_replays(run, taught["model"]["path"], k3_loss(taught, run, 0.8, clamp=1), "actor/distillation/loss")
    assert not [name for name in tiny.read_metrics(run)[1] if name.startswith(("critic/", "reward/"))]


def test_the_negated_kl_can_be_an_advantage_beside_the_rewards(taught, recipe):
    settings = ["distillation.use_rewards=true", "distillation.as_advantage=true", "distillation.estimator=k1"]
    run = covey.train(taught | {"reward": recipe["reward"]}, overrides=[*settings, "distillation.coef=0.5"])

    def loss_of(model, step):
        scores = torch.tensor([line["score"] for line in tiny.read_lines(run / "samples" / f"{step}.jsonl")]).view(
            -1, 2
        )
        advantages = ((scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)).flatten()
        responses = [*zip(log_ratios(taught, run, model, step), advantages, strict=True)]
        ratio = torch.cat([(ours - ours.detach()).exp() for (ours, _), _ in responses])
        distilled = (ratio * torch.cat([kl.detach() for (_, kl), _ in responses])).mean()
        rewarded = -(ratio * torch.cat([advantage.expand_as(kl) for (_, kl), advantage in responses])).mean()
        total = rewarded + 0.5 * distilled
        return distilled.detach() + total - total.detach()  # the value that is logged, with the whole gradient

    assert_replays(run, taught["model"]["path"], loss_of, "actor/distillation/loss")


@pytest.mark.parametrize(
    "overrides", [["train.max_lag=1"], ["distillation.as_advantage=true", "distillation.estimator=k1"]]
)
def test_the_policy_comes_to_agree_with_its_teacher(taught, overrides, capsys):
    path = taught["distillation"]["teachers"]["other"]["path"]
    taught |= {"distillation": {"teachers": {"one": {"path": path}}, "use_rewards": False}, "optimizer": {"lr": 3e-3}}
    run = covey.train(
        taught, overrides=[*overrides, "train.steps=15", "sampling.n=32", "sampling.max_response_length=1"]
    )

    def exact_kl(model):
        prompt = torch.tensor([tiny.read_lines(run / "samples" / "1.jsonl")[0]["prompt_ids"]])
        ours, theirs = (each(prompt).logits[0, -1, : len(tiny.WORDS)].log_softmax(-1) for each in (model, load(path)))
        return (ours.exp() * (ours - theirs)).sum()

    assert exact_kl(load(run / "model")) < 0.6 * exact_kl(load(taught["model"]["path"]))
    assert "learning signal" not in capsys.readouterr().out


def test_a_resumed_adapter_ends_as_an_unbroken_one(taught, tmp_path):
    common = ["lora.rank=4", "checkpoint.every=end", "algorithm.kl_coef=0.1", "system.offload_reference=true"]
    whole = covey.train(taught, overrides=[*common, "train.steps=3", f"run.dir={tmp_path / 'whole'}"])
    covey.train(taught, overrides=common)
    resumed = covey.train(taught, overrides=[*common, "train.steps=3"])
    for name in ("actor/distillation/loss", "actor/kl_loss", "actor/grad_norm"):
        assert tiny.read_metrics(resumed)[3][name] == tiny.read_metrics(whole)[3][name] > 0


def test_teachers_are_in_the_memory_plan(taught):
    sizes = [4 * load(teacher["path"]).num_parameters() for teacher in taught["distillation"]["teachers"].values()]
    with assemble.prepare(load_recipe(taught)) as preparation:
        work = preparation.workload(torch.float32)
    assert work.offloaded_bytes(Placement(reference=True)) == sum(sizes)
    assert work.resident_bytes == 4 * 4 * work.policy.num_parameters + sum(sizes)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["distillation.teachers.other.data_sources=[poems]"], "words.jsonl, line 1 has the data_source 'words'"),
        (["distillation.teachers.counter.data_sources=[sum]"], "counter would teach no row.* sums, words"),
        (["distillation.teachers.other.data_sources=[sums]"], "two teachers have 'sums'"),
        (["distillation.teachers.counter.data_sources=[]"], "all teachers but one need data_sources"),
        (["distillation.teachers.other.path=./nowhere"], "distillation.teachers.other.path"),
        (["distillation.estimator=k1"], "ignores the teacher"),
        (["distillation.as_advantage=true"], "k3 also lowers the tokens that the teacher finds likelier"),
        (["distillation.as_advantage=true", "distillation.estimator=abs"], "Set distillation.estimator=k1"),
        (["kl_penalty.coef=0.1"], "cannot have kl_penalty.coef"),
    ],
)
def test_teachers_that_do_not_fit_the_run_are_refused(taught, overrides, message):
    with pytest.raises(UserError, match=message):
        covey.train(taught, overrides=overrides)


def test_a_teacher_with_another_vocabulary_is_refused(taught, tmp_path):
    file = tmp_path / "other" / "tokenizer.json"
    fields = json.loads(file.read_text())
    fields["model"]["vocab"] |= {"c": tiny.ID["d"], "d": tiny.ID["c"]}
    file.write_text(json.dumps(fields))
    with pytest.raises(UserError, match=r"another vocabulary.*distillation\.teachers\.other\.path"):
        covey.train(taught)


def test_a_teacher_sees_the_prompts_image(tmp_path):
    kind, picture = transformers.AutoModelForImageTextToText, tmp_path / "picture.png"
    picture.write_bytes(tiny_vision.picture(48, 80, 0))
    start, path = (tiny_vision.save_model(tmp_path / str(seed), "qwen2_5_vl", seed) for seed in (0, 1))
    recipe = {
        "model": {"path": start},
        "data": {"train_files": tiny.write_rows(tmp_path / "rows.jsonl", ["<image>What?"], images=[str(picture)])},
        "sampling": {"n": 2, "max_response_length": 3},
        "distillation": {"teachers": {"one": {"path": path}}, "use_rewards": False, "estimator": "k2"},
        "reward": {"workers": 1},
        "optimizer": OPTIMIZER,
        "train": {"prompts_per_step": 1},
        "system": {"device": "cpu"},
        "run": {"dir": str(tmp_path / "run")},
        "seed": 1,
    }
    run, teacher = covey.train(recipe), load(path, kind)

    def loss_of(model, step):
        responses = [line["response_ids"] for line in tiny.read_lines(run / "samples" / f"{step}.jsonl")]
        ours, theirs = (
            torch.cat([logprobs_after(each, start, picture, "What?", ids) for ids in responses])
            for each in (model, teacher)
        )
        return (ours - theirs.detach()).square().mean() / 2

    assert_replays(run, start, loss_of, "actor/distillation/loss", kind)

    tiny.make_model(vocab_size=320).save_pretrained(tmp_path / "blind")
    with pytest.raises(UserError, match="line 1 has image input, which its teacher"):
        covey.train(
            recipe, overrides=[f"distillation.teachers.one.path={tmp_path / 'blind'}", f"run.dir={tmp_path / 'b'}"]
        )


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("placement", ["cluster.devices=2", "cluster.pools.reference=1"])
def test_sharded_teachers_equal_the_plain_calculation(taught, placement):
    run = covey.train(taught, overrides=[placement])
    assert_replays(run, taught["model"]["path"], k3_loss(taught, run), "actor/distillation/loss")
