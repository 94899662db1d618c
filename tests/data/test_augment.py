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
