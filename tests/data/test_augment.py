import torch

from fdds.data import augment


def test_matched_images_keep_their_order_and_take_the_references_values():
    images, references = torch.rand(2, 2, 3, 5, 7, generator=torch.Generator().manual_seed(0))
    matched = augment.match_histograms(images, references).flatten(2)
    assert torch.equal(matched.argsort(2), images.flatten(2).argsort(2))
    assert torch.equal(matched.sort(2).values, references.flatten(2).sort(2).values)


def test_a_flat_region_stays_flat_when_histograms_are_matched():
    image, reference = torch.tensor([[0.0, 0, 0, 1], [0.4, 0.3, 0.2, 0.1]]).view(2, 1, 1, 2, 2)
    assert torch.equal(
        augment.match_histograms(image, reference).flatten(), torch.tensor([0.2, 0.2, 0.2, 0.4])
    )


def test_restroking_both_thickens_and_thins_a_stroke_and_leaves_the_far_ground():
    torch.manual_seed(0)
    bars = torch.zeros(64, 1, 16, 16)
    bars[..., 6:10] = 1
    found = augment.restroke(bars, 1.0)
    widths = found.sum(3).mean((1, 2))
    assert 2 < widths.min() < 3 and 5 < widths.max() < 6
    assert not found[..., :3].any()


def test_bending_gives_no_tail_to_a_stroke_that_touches_the_edge():
    torch.manual_seed(0)
    images = torch.full((64, 1, 32, 32), 0.25)
    images[..., 0, 14:18] = 1
    ink = (augment.warp(images, 1.0, 1.0) - 0.25).sum((1, 2, 3))
    assert ink.max() < 3 * (4 * 0.75) < (augment.warp(images, 1.0) - 0.25).sum((1, 2, 3)).max()


def test_enlarging_scales_about_half_the_images_and_leaves_the_rest():
    torch.manual_seed(0)
    images = torch.zeros(64, 1, 32, 32)
    images[..., 12:20, 12:20] = 1
    areas = augment.warp(images, 0.0, enlarge=1.5).sum((1, 2, 3)).round()
    assert set(areas.tolist()) == {64, 144} and 20 < (areas == 144).sum() < 44
