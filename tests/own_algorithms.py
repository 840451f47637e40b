"""A user's file of estimators and losses."""

import torch


def sign(rewards, groups, scale):
    scores = rewards.sum(1)
    means = torch.stack([scores[groups == group].mean() for group in groups])
    return scale * (scores - means).sign()


def against_the_critic(rewards, values, mask):
    returns = rewards.sum(1, keepdim=True) * mask
    return returns - values, returns


def reinforce(logprob, advantage):
    return -advantage * logprob, {"surprise": -logprob}


def asks_too_much(rewards, moon): ...


def one_number(rewards):
    return rewards.sum()


def divides_by_zero(logprob):
    return 1 / 0


def detached(logprob):
    return logprob.detach()
