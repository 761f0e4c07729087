import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from vitpe.position import (
    SequenceTable,
    SinusoidalTable,
    packed_position_ids,
    position_ids,
    sliding_windows,
    truncate,
)

TOKENS = torch.tensor([[5, 6, 7, 8, 9, 10], [3, 3, 11, 12, 13, 14]])
MASK = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
SMALL = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def table_from_embedding(embedding, offset=0):
    table = SequenceTable(len(embedding.weight) - offset, embedding.weight.shape[1], offset=offset)
    table.load_state_dict(embedding.state_dict())
    return table


def first_block_input(model, *args, **kwargs):
    return model(*args, output_hidden_states=True, **kwargs).hidden_states[0]


@pytest.fixture
def gpt2():
    return hf.GPT2Model(hf.GPT2Config(**SMALL, max_position_embeddings=8)).eval()


def test_it_starts_from_a_narrow_normal_and_only_used_rows_get_gradient():
    table = SequenceTable(512, 64, offset=2)
    assert table.weight.std().item() == pytest.approx(0.02, rel=0.02)
    table(torch.randn(3, 4, 64), past=10).sum().backward()
    assert table.weight.grad.any(1).nonzero().flatten().tolist() == [12, 13, 14, 15]


def test_a_position_past_the_end_gives_both_numbers_before_any_lookup():
    table = SequenceTable(8, 4).to("meta")
    embeddings = torch.empty(1, 3, 4, device="meta")
    assert table(embeddings, past=5).shape == (1, 3, 4)
    for options in ({"past": 9}, {"positions": torch.tensor([0, 11, 2])}):
        with pytest.raises(ValueError, match=r"Position 11 .* 8 positions"):
            table(embeddings, **options)
    with pytest.raises(ValueError, match="negative"):
        table.rows(torch.tensor([-1]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda table: table(TOKENS), "rows method"),
        (lambda table: table(torch.zeros(2, 6, 4), torch.zeros(2, 1).long()), "one id per token"),
        (lambda table: table.rows(torch.ones(3)), "int64"),
        (lambda table: position_ids(MASK[:, -1:], past=5), "cached and new"),
        (lambda table: position_ids(torch.tensor([0, -1e9])), "other values"),
        (lambda table: sliding_windows(20, 8, stride=9), "stride"),
    ],
)
def test_wrong_arguments_are_refused_with_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(SequenceTable(8, 4))


def test_gpt2_with_and_without_a_cache(gpt2):
    table = table_from_embedding(gpt2.wpe)
    assert_close(table(gpt2.wte(TOKENS)), first_block_input(gpt2, TOKENS))
    cache = gpt2(TOKENS[:, :4]).past_key_values
    assert_close(table(gpt2.wte(TOKENS[:, 4:]), past=4), first_block_input(gpt2, TOKENS[:, 4:], past_key_values=cache))


def test_left_padding_and_packing_give_what_each_text_gives_alone(gpt2):
    alone = gpt2(TOKENS[1:, 2:]).last_hidden_state
    assert_close(gpt2(TOKENS, attention_mask=MASK, position_ids=position_ids(MASK)).last_hidden_state[1:, 2:], alone)
    packed = table_from_embedding(gpt2.wpe)(
        gpt2.wte(TOKENS[1:]), packed_position_ids(torch.tensor([[4, 4, 9, 9, 9, 9]]))
    )
    assert_close(packed[:, 2:], first_block_input(gpt2, TOKENS[1:, 2:]))


def test_bert_with_its_segments_and_norm():
    bert = hf.BertModel(hf.BertConfig(**SMALL, intermediate_size=8, max_position_embeddings=8)).eval().embeddings
    summed = table_from_embedding(bert.position_embeddings)(
        bert.word_embeddings(TOKENS) + bert.token_type_embeddings(MASK)
    )
    assert_close(bert.LayerNorm(summed), bert(TOKENS, token_type_ids=MASK))


@pytest.mark.parametrize("past", [0, 4])
def test_opt_with_its_offset_padding_and_cache(past):
    opt = hf.OPTModel(hf.OPTConfig(**SMALL, ffn_dim=8, max_position_embeddings=8)).decoder
    table = table_from_embedding(opt.embed_positions, offset=2)
    is_real = MASK[:, past:].bool()
    assert table.max_len == 8
    assert_close(table.rows(position_ids(MASK, past=past))[is_real], opt.embed_positions(MASK, past)[is_real])


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6))
def test_packed_ids_restart_with_each_document(lengths):
    documents = torch.tensor([number % 2 for number, length in enumerate(lengths) for _ in range(length)])
    assert packed_position_ids(documents).tolist() == [step for length in lengths for step in range(length)]


@given(st.integers(0, 60), st.integers(1, 12), st.integers(1, 12))
def test_windows_fit_and_cover_every_token_once(length, max_len, stride):
    windows = sliding_windows(length, max_len, min(stride, max_len))
    assert [token for _, stop, fresh in windows for token in range(fresh, stop)] == list(range(length))
    assert all(stop - start == min(max_len, length) and start <= fresh < stop for start, stop, fresh in windows)


def test_truncation_keeps_either_end():
    assert truncate(TOKENS, 2).tolist() == [[5, 6], [3, 3]]
    assert truncate(TOKENS, 2, "last").tolist() == [[9, 10], [13, 14]]


def test_interpolation_keeps_the_offset_rows():
    table = SequenceTable(8, 4, offset=2)
    longer = table.resized(15, "big_vision")
    assert (longer.max_len, longer.offset) == (15, 2)
    assert torch.equal(longer.weight[:2], table.weight[:2])
    linear = torch.nn.functional.interpolate(table.weight[2:].T[None], 15, mode="linear", align_corners=True)
    assert_close(longer.weight[2:], linear[0].T)


def test_the_sinusoidal_table_is_distilberts_and_has_no_end():
    from transformers.models.distilbert.modeling_distilbert import create_sinusoidal_embeddings

    theirs = torch.empty(50, 7)
    table = SinusoidalTable(7)
    create_sinusoidal_embeddings(50, 7, theirs)
    assert_close(table(torch.zeros(50, 7)), theirs)
    assert table.rows(torch.tensor([10**8]))[0, 0].item() == pytest.approx(0.9316390, abs=1e-6)
    assert not list(table.parameters())
