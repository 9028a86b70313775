"""Experience: logged episodes, the windows cut from them, and the replay."""
