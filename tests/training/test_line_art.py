import torch

from polydomain.training.line_art import restyle_line_art


def draw_bar(background, foreground):
    image = torch.tensor(background).view(1, 3, 1, 1).repeat(1, 1, 28, 28)
    image[0, :, 10:16, 4:8] = torch.tensor(foreground).view(3, 1, 1)
    return image


def restyle(images, uniform, is_selected=True):
    selection = torch.full((len(images),), is_selected)
    return restyle_line_art(images.clone(), selection, torch.tensor([uniform] * len(images)))


def test_foreground_is_stretched_over_the_frame_and_keeps_its_color():
    restyled = restyle(draw_bar([0.9, 0.9, 0.9], [0.6, 0.1, 0.1]), [1.0, 1, 0, 0, 0])
    expected = torch.tensor([0.6, 0.1, 0.1]).view(3, 1, 1).expand(3, 20, 20)
    torch.testing.assert_close(restyled[0, :, 4:24, 4:24], expected, atol=0.02, rtol=0)


def test_aspect_ratio_can_be_preserved():
    is_ink = restyle(draw_bar([0.0] * 3, [1.0] * 3), [1.0, 1, 1, 0, 0])[0, 0] > 0.5
    assert is_ink[:, 14].all()
    assert abs(int(is_ink[14].sum()) - 28 * 4 / 6) < 1.5


def test_photos_blank_images_and_unselected_images_are_unchanged():
    photos = torch.rand(4, 3, 28, 28, generator=torch.Generator().manual_seed(0))
    for images in (photos, 0.5 + photos / 20, torch.full((1, 3, 28, 28), 0.3)):
        torch.testing.assert_close(restyle(images, [0.5] * 5), images)
    bar = draw_bar([0.0] * 3, [1.0] * 3)
    assert torch.equal(restyle(bar, [0.5] * 5, is_selected=False), bar)
