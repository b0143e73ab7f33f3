import pytest

from tubeflow.errors import ConfigurationError
from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.tasks.evaluation.ablation_plan import AblationPlan


def test_ablation_scores_a_validation_fold_unless_test_is_set(data):
    def build_plan(**options):
        arguments = "jhmdb", data / "jhmdb", 1, "default", ["links"], [], None, True, []
        return AblationPlan.build_plan(*arguments, **options)

    plan, test_plan = build_plan(), build_plan(test=True)
    scored, trained, all_training, test = (
        {example.source.video for example in examples}
        for examples in (
            plan.benchmark.examples, plan.training_examples,
            test_plan.training_examples, test_plan.benchmark.examples,
        )
    )  # fmt: skip
    assert scored and scored | trained == all_training
    assert scored.isdisjoint(trained | test)
    fingerprint = next(iter(plan.run_config.card.trained_on.values()))
    records = [VideoRecord("a", fingerprint=fingerprint), VideoRecord("b", fingerprint="other")]
    assert plan.count_detector_overlap(records) == 1
    with pytest.raises(ConfigurationError, match="only one of"):
        build_plan(test=True, validation_fold=2)
