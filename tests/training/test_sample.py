"""`trainer.sample` on models whose tokenizer or template is not the one that they came with."""

from transformers import AutoTokenizer

from trainer import sample


def sampled(capsys, folder, *flags):
    capsys.readouterr()
    assert sample.main([str(folder), "--temperature", "0", "--max_new_tokens", "40", *flags]) == 0
    return capsys.readouterr().out.strip()


def test_a_reply_ends_at_a_terminator_of_several_tokens(train, chat, capsys):
    run = train(**chat | {"chat_format": "qwen", "max_steps": 120, "lr": 0.01, "batch_size": 14})
    assert len(AutoTokenizer.from_pretrained(run / "final").tokenize("<|im_end|>")) > 1
    assert sampled(capsys, run, "--prompt", "a fox sees Ida") == "Ida wakes"


def test_an_adapter_with_added_tokens_answers_as_its_merged_model(train, chat, causal_toy, tmp_path, capsys):
    tokenizer = AutoTokenizer.from_pretrained(causal_toy / "llama")
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    run = train(**chat | {"tokenizer_dir": tmp_path / "tokenizer", "chat_format": "qwen", "lora_rank": 2})
    assert sampled(capsys, run / "step-8") == sampled(capsys, run / "final") != ""


def test_a_model_without_a_padding_id_continues_lines_that_sep_ends(train, clm, causal_toy, capsys):
    run = train(**clm | {"model_config": None, "model_name_or_path": causal_toy / "llama"})
    assert len(sampled(capsys, run, "--prompt", "a fox").removeprefix("a fox")) > 0
