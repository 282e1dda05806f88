"""The private names that large models need, against the real libraries."""

import pickle

import pytest
import torch
from torch import nn

from torchere.internals import deepspeed, fsdp, layers, tensors, transformers

from jobs import on_ranks
from large import on_all, tiny_model, whole_weights
from reference import Net, loader, plain_loop


def test_a_view_has_a_base():
    """``_base``."""
    whole = torch.ones(4)
    assert tensors.is_view(whole[:2]) and not tensors.is_view(whole)


def test_attention_has_an_initialiser_of_another_name():
    """``_reset_parameters``."""
    nn.init.ones_((attention := nn.MultiheadAttention(4, 2)).in_proj_bias)
    layers.torchs_initialiser(attention)(attention)
    assert not attention.in_proj_bias.any() and layers.torchs_initialiser(nn.Linear(1, 1)) is None


def test_the_weights_of_a_recurrent_layer_can_be_swapped():
    """``_flat_weights`` and ``_flat_weight_refs``."""
    layer, inputs = nn.RNN(1, 1, bias=False), torch.ones(1, 1)
    with layers.without_weak_references(layer):
        torch.utils.swap_tensors(layer.weight_ih_l0, nn.Parameter(torch.zeros(1, 1)))
    assert not layer(inputs)[0].any()
    assert torch.func.functional_call(layer, {"weight_ih_l0": torch.ones(1, 1)}, inputs)[0].all()


@pytest.mark.large_models
def test_a_model_of_transformers_initialises_one_part():
    """``_init_weights`` and ``_keys_to_ignore_on_load_unexpected``."""
    pytest.importorskip("transformers")
    model = tiny_model("gpt2")
    nn.init.zeros_((table := model.transformer.wpe).weight)
    transformers.initialise_part(model, table)
    assert table.weight.std().item() == pytest.approx(0.3, rel=0.1)
    assert any("attn" in pattern for pattern in transformers.obsolete_key_patterns(model))


@pytest.mark.large_models
@on_ranks(2)
def test_fsdps_loading_hooks_are_known(world):
    """``_module_to_pre_load_state_dict_hook_handle`` and ``_post_load_hook_handle``."""
    on_all("fsdp").fit(model := Net(), loader())
    layer = model.net[0]
    own = layer.register_load_state_dict_post_hook(print)
    hooks = {*layer._load_state_dict_pre_hooks, *layer._load_state_dict_post_hooks}
    assert len(hooks) > 1 and hooks - fsdp.loading_hook_ids(model) == {own.id}


@pytest.mark.large_models
@on_ranks(2, each=("deepspeed_stage_2", "deepspeed_stage_2_offload", "deepspeed_stage_3"))
def test_deepspeeds_shares_are_found_and_its_marks_removed(world, strategy):
    """``_hp_mapping``, ``_get_fp32_grad_state_partition``, ``_wait_for_offload_copies``, ``_coalesce_grad_reduction``
    and ``_external_params``; ``_dp_group``, ``_index_in_param_group``, ``_zero_optimizer`` and
    ``_backward_prologue``."""

    class Model(Net):
        def on_before_optimizer_step(self, optimizer):
            with deepspeed.one_backward_pass(engine := self.trainer.strategy.model, torch.ones(())):
                assert engine._backward_prologue.__wrapped__.__self__ is engine
            zero, weights = self.trainer.strategy.model.optimizer, whole_weights(self.net)
            for name, parameter in self.net.named_parameters():
                if share := deepspeed.master_share(zero, parameter):
                    (start, master), (gradient,) = share, deepspeed.gradient_shares(zero, [parameter])
                    own = slice(start, start + len(master))
                    torch.testing.assert_close(master, weights[name].flatten()[own])
                    torch.testing.assert_close(gradient, expected[name].grad.flatten()[own])
                    compared.append(name)

    expected, compared = dict(plain_loop(loader(4, 4)).named_parameters()), []
    on_all(strategy).fit(model := Model(), loader(2, 4))
    assert compared
    if not strategy.endswith("3"):
        assert not any(map(vars, pickle.loads(pickle.dumps(model.net)).parameters()))
        return
    assert {"_external_params", *deepspeed.PASS_COUNTERS} <= vars(model.net[0]).keys()
    deepspeed.forget_engine(model)
    assert not {"_external_params", "pre_bwd_fn", *deepspeed.PASS_COUNTERS} & vars(model.net[0]).keys()


@pytest.mark.large_models
@on_ranks(3)
def test_ddps_buckets_are_laid_out_once(world):
    """``_push_all_rebuilt_params`` and ``_rebuild_buckets``, by their purpose: a resume on three ranks."""
    from large import check_exact_resume

    check_exact_resume("ddp")
