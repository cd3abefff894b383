import pytest
import torch

from datamod.transforms import RandomResizedCrop


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("scale", [(0.08, 1.0), (1.0, 1.0)])
@pytest.mark.parametrize("shape", [(3, 64, 64), (3, 70, 90), (1, 200, 20)])
def test_one_image_gets_the_crop_of_a_batch_of_one_in_new_memory(shape, scale, dtype):
    image, step = torch.randint(256, shape).to(dtype), RandomResizedCrop(64, scale, (1, 1))
    torch.manual_seed(0)
    expected = [step(image[None])[0] for _ in range(3)]
    torch.manual_seed(0)
    crops = [step(image) for _ in range(3)]
    image.zero_()
    torch.testing.assert_close(crops, expected, rtol=0, atol=0, check_stride=True)
