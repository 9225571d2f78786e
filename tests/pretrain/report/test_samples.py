from transformers import BertConfig, BertForMaskedLM

from mlm_collator import MLMCollator
from mlm_collator.pretrain.report.samples import samples


def test_a_sample_hides_a_whole_word_and_not_a_piece_of_one(bert):
    config = BertConfig(vocab_size=len(bert), hidden_size=12, num_hidden_layers=1)
    rows = [bert("Unaffable xenophobes tokenize unaffable xenophobes daily")]
    (sample,) = samples("mlm", BertForMaskedLM(config), MLMCollator(bert, max_length=64), rows)
    assert sample.endswith("(text: daily)")
