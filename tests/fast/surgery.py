"""What users do to a model. Each function changes one in place, or returns another."""

import copy
from functools import wraps

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune


def layers(model):
    return next(each for each in model.base_model.modules() if isinstance(each, nn.ModuleList))


def first(outputs):
    return outputs[0] if isinstance(outputs, tuple) else outputs


def mapped(outputs, function):
    return (function(outputs[0]), *outputs[1:]) if type(outputs) is tuple else function(outputs)


def nothing(model):
    pass


def drop_the_last_layer(model):
    del layers(model)[-1]


def replace_the_last_layer(model):
    layers(model)[-1] = copy.deepcopy(layers(model)[0])


def append_a_layer(model):
    layers(model).append(copy.deepcopy(layers(model)[-1]))
    if hasattr(model.config, "layer_types"):
        model.config.layer_types = [*model.config.layer_types, model.config.layer_types[-1]]
    model.config.num_hidden_layers += 1


def swap_the_layers(model):
    layers(model)[0], layers(model)[1] = layers(model)[1], layers(model)[0]


def copy_the_encoder(model):
    setattr(model, model.base_model_prefix, copy.deepcopy(model.base_model))


def copy_the_model_and_drop_a_layer(model):
    drop_the_last_layer(model := copy.deepcopy(model))
    return model


def prune_weights(model):
    layer = next(each for each in layers(model)[-1].modules() if type(each) is nn.Linear)
    prune.l1_unstructured(layer, "weight", 0.5)


def ask_for_hidden_states(model):
    model.config.output_hidden_states = True


def halve_the_logits(model):
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits / 2)


def squash_a_layer(model):
    layers(model)[-1].register_forward_hook(lambda _, __, outputs: mapped(outputs, torch.tanh))


def replace_the_loss_function(model):
    def doubled(logits, labels, num_items_in_batch=None, **_):
        total = cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum")
        return (
            2
            * total
            / ((labels != -100).sum() if num_items_in_batch is None else num_items_in_batch)
        )

    model.loss_function = doubled  # which only some classes call


# The changes above treat each sequence by itself. Those below depend on the batch's shape.


def mix_up_a_layer(model):
    def hook(layer, _, outputs):
        return mapped(outputs, lambda states: 0.7 * states + 0.3 * states.flip(0))

    layers(model)[0].register_forward_hook(hook)


def mix_up_in_a_layers_forward(model):
    layer, forward = layers(model)[0], layers(model)[0].forward

    @wraps(forward)
    def in_training_only(states, *args, **kwargs):
        return forward(states + layer.training * states.flip(0), *args, **kwargs)

    layer.forward = in_training_only


def mix_up_in_a_subclass_of_a_layer(model):
    layer = layers(model)[0]

    class Mixing(type(layer)):
        def __call__(self, states, *args, **kwargs):
            return super().__call__(states + self.training * states.flip(0), *args, **kwargs)

    layer.__class__ = Mixing


def scale_gradients_by_position(model):
    def hook(layer, gradients):
        return (gradients[0] * torch.linspace(0, 2, gradients[0].shape[1])[:, None],)

    layer = [each for each in layers(model)[-1].modules() if type(each) is nn.Linear][-1]
    layer.register_full_backward_pre_hook(hook)


def _add_a_term(model, module, term):
    terms = []
    module.register_forward_hook(lambda _, __, outputs: terms.append(term(outputs)))

    def add(model, _, outputs):
        if outputs.loss is not None:
            outputs.loss = outputs.loss + terms[-1]

    model.register_forward_hook(add)


def add_a_z_loss(model):
    _add_a_term(model, model.get_output_embeddings(), lambda x: x.logsumexp(2).square().mean() / 9)


def add_a_loss_on_the_first_state(model):
    _add_a_term(model, layers(model)[-1], lambda outputs: first(outputs)[:, 0].square().mean())


def add_a_term_around_forward(model):
    forward = model.forward

    @wraps(forward)
    def penalised(*args, **kwargs):
        outputs = forward(*args, **kwargs)
        outputs.loss = outputs.loss + outputs.logits.square().mean()
        return outputs

    model.forward = penalised


BY_SEQUENCE = [
    nothing,
    drop_the_last_layer,
    replace_the_last_layer,
    append_a_layer,
    swap_the_layers,
    copy_the_encoder,
    copy_the_model_and_drop_a_layer,
    prune_weights,
    ask_for_hidden_states,
    halve_the_logits,
    squash_a_layer,
    replace_the_loss_function,
]
BY_BATCH = [
    mix_up_a_layer,
    mix_up_in_a_layers_forward,
    mix_up_in_a_subclass_of_a_layer,
    scale_gradients_by_position,
]
NEW_TERMS = [add_a_z_loss, add_a_loss_on_the_first_state, add_a_term_around_forward]
