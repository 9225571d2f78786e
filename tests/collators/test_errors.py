"""Bad input gets an error that names the cause."""

import numpy as np
import pytest
from support import load_tokenizer, toy_collator

from mlm_collator import MLMCollator


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mlm_probability": 15}, "mlm_probability must be a number from 0 to 1, got 15"),
        ({"mlm_probability": float("nan")}, "mlm_probability must be"),
        ({"mask_replace_prob": 0.95}, "must not add up to more than 1"),
        ({"strategy": "exakt"}, "strategy must be one of .*'exakt'"),
        ({"return_tensors": "tf"}, "return_tensors must be one of"),
        ({"label_pad": "zero"}, "label_pad"),
        ({"label_pad": 50}, "labels would be ambiguous"),
        ({"min_predictions": 5, "max_predictions": 2}, "must not exceed max_predictions"),
        ({"padding": "max_length"}, "needs max_length"),
        ({"pad_to_multiple_of": 0}, "at least 1"),
        ({"no_mask_tokens": ["the"]}, "convert_tokens_to_ids"),
        ({"no_mask_tokens": [100]}, "id 100, outside the vocabulary"),
        ({"random_tokens": [1]}, "special or unused id 1"),
        ({"random_tokens": []}, "no token to draw"),
        ({"whole_word_mask": True, "unit": "span"}, "whole_word_mask=True means"),
        ({"min_span_length": 11}, "must not exceed max_span_length"),
        ({"mlm": False, "unit": "word"}, "need mlm=True"),
        ({"rate_schedule": {0.5: 0.3}}, "rising from 0"),
    ],
)
def test_bad_options_are_refused_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        toy_collator(**options)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([], "batch is empty"),
        ({"input_ids": []}, "batch is empty"),
        ([[], []], "no example has any token"),
        (["some text"], "Tokenize text first"),
        ([{"text": "some text"}], "no input_ids.*Tokenize"),
        ([5, 6, 7], "Wrap it in a list"),
        ([[5, 100]], "id 100, outside the vocabulary"),
        ([[5, -1]], "id -1, outside the vocabulary"),
        ([np.array([5, -1], np.int32)], "id -1, outside the vocabulary"),
        ([[5.5, 6.0]], "list of integers"),
        ([[[5, 6]]], "return_tensors"),
        ([{"input_ids": [5]}, {"input_ids": [5], "labels": [5]}], "same columns"),
        ([{"input_ids": [5, 6], "attention_mask": [1]}], "one number for each token"),
        (np.full((1, 2**20 + 1), 5), "above the limit of 1,048,576"),
    ],
)
def test_bad_examples_are_refused(examples, message):
    with pytest.raises(ValueError, match=message):
        toy_collator()(examples)


def test_a_tokenizer_must_have_the_tokens_that_the_job_needs():
    gpt2 = load_tokenizer("gpt2")
    with pytest.raises(ValueError, match="no mask token"):
        MLMCollator(gpt2)
    with pytest.raises(ValueError, match="no padding token"):
        MLMCollator(gpt2, mlm=False)([[5], [5, 6]])
    with pytest.raises(TypeError, match="from_ids"):
        MLMCollator("bert-base-uncased")
