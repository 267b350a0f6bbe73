import numpy as np
import silero


@silero.needs_silero
@silero.needs_speech
def test_the_keras_model_gives_what_its_makers_file_does_over_a_minute():
    sound = silero.speech(60)
    wanted = silero.by_its_makers(sound)
    assert np.mean(wanted < 0.05) > 0.2 and np.mean(wanted > 0.95) > 0.2
    np.testing.assert_allclose(silero.trained()(sound[None])[0], wanted, rtol=0, atol=1e-4)
