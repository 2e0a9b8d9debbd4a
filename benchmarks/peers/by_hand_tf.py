"""The laptop recipes' networks and losses, as a TensorFlow user would write them: Keras layers in a `tf.function`."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

MEAN, SPREAD = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])


def block(x, width, size, kind=None, relu=True, frozen=False, **options):
    kind = kind or (layers.Conv2D if x.ndim == 4 else layers.Conv3D)
    x = layers.BatchNormalization(trainable=not frozen)(
        kind(width, size, padding="same", use_bias=False, **options)(x)
    )
    return layers.ReLU()(x) if relu else x


def volume(config, classes):
    def stage(x, width, depth):
        for _ in range(depth):
            x = block(x, width, 3)
        return x

    inputs, depths, width, skips = (
        keras.Input((*config.augment.crop, 1)),
        config.model.depths,
        config.model.width,
        [],
    )
    x = stage(inputs, width, depths[0]) + inputs
    for level, depth in enumerate(depths[1:], 1):
        skips.append(x)
        x = (x := block(x, width << level, 2, strides=2)) + stage(x, width << level, depth)
    for level in reversed(range(len(skips))):
        x = block(x, width << level, 2, layers.Conv3DTranspose, strides=2) + skips[level]
        x = x + stage(x, width << level, depths[level])
    net = keras.Model(inputs, layers.Conv3D(classes, 1)(x))

    def loss(volumes, masks):
        logits, masks, axes = net(volumes, training=True), tf.cast(masks, tf.int32), (1, 2, 3)
        chances, truth = tf.nn.softmax(logits), tf.one_hot(masks, classes)
        dice = (2 * tf.reduce_sum(chances * truth, axes) + 1) / (tf.reduce_sum(chances + truth, axes) + 1)
        return (
            tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(masks, logits))
            + 1
            - tf.reduce_mean(dice[:, 1:])
        )

    return net, loss


def video(config, classes):
    inputs, width = keras.Input((config.data.frames, config.data.size, config.data.size, 3)), config.model.width
    x = block(inputs, width, 3, strides=(1, 2, 2))
    for multiple in (2, 4):
        x = layers.MaxPool3D(2)(block(x, multiple * width, 3))
    x = layers.Dropout(0.3)(layers.GlobalAveragePooling3D()(block(x, 8 * width, 3)))
    net = keras.Model(inputs, layers.Dense(classes)(x))

    def loss(clips, labels):
        x = (tf.cast(clips, tf.float32) - MEAN) / SPREAD
        logits = net(2 * (x - tf.reduce_mean(x, 1, keepdims=True)), training=True)
        return tf.reduce_mean(
            keras.losses.categorical_crossentropy(tf.one_hot(labels, classes), logits, True, 0.1)
        )

    return net, loss


def neighbours(x, dilations, centre=False):
    reach, side = max(dilations), x.shape[1]
    cells = np.arange(-reach, side + reach).clip(0, side - 1)
    x = tf.gather(tf.gather(x, cells, axis=1), cells, axis=2)
    steps = [
        (reach + gap * a, reach + gap * b)
        for gap in dilations
        for a in (-1, 0, 1)
        for b in (-1, 0, 1)
        if a or b or centre
    ]
    return tf.stack([x[:, top : top + side, left : left + side] for top, left in steps], 1)


def weak(config, classes):
    def residual(x, width, stride, trainable):
        options = {"frozen": True, "trainable": trainable}
        y = block(block(x, width, 3, strides=stride, **options), width, 3, relu=False, **options)
        return layers.ReLU()(y + (x if stride == 1 else block(x, width, 1, relu=False, strides=2, **options)))

    inputs, side, dilations = (
        keras.Input((config.data.size, config.data.size, 3)),
        config.data.size // 4,
        config.masks.dilations,
    )
    x = layers.MaxPool2D(3, 2, "same")(block(inputs, 64, 7, strides=2, frozen=True, trainable=False))
    x = early = residual(residual(x, 64, 1, False), 64, 1, False)
    for width in (128, 256):
        x = residual(residual(x, width, 2, True), width, 1, True)
    pooled = layers.UpSampling2D(side // 4)(
        layers.Conv2D(32, 1, activation="relu")(layers.GlobalAveragePooling2D(keepdims=True)(x))
    )
    x = block(layers.concatenate([block(x, 32, 1), block(x, 32, 3, dilation_rate=2), pooled]), 32, 1)
    deep = block(
        layers.concatenate([layers.UpSampling2D(4, interpolation="bilinear")(x), block(early, 16, 1)]), 32, 3
    )
    cues = layers.GlobalMaxPool2D(keepdims=True)(block(deep, 64, 1))
    shallow = layers.BatchNormalization(center=False, scale=False)(layers.Conv2D(32, 1, use_bias=False)(early))
    shallow = block(layers.ReLU()(shallow * (1 + cues[..., :32]) + cues[..., 32:]), 32, 1)
    x = layers.Dropout(0.1)(block(shallow + layers.Dropout(0.3)(deep - shallow), 32, 3))
    net = keras.Model(inputs, layers.Conv2D(classes - 1, 1)(x))

    def loss(images, targets):
        images, tags, axes = tf.cast(images, tf.float32), targets["tags"], (1, 2)
        maps = net((images - MEAN) / SPREAD, training=True)
        logits = tf.concat([tf.ones_like(maps[..., :1]), maps], -1)
        masks = tf.nn.softmax(logits)
        area = tf.reduce_mean(masks[..., 1:], axes)
        scores = tf.reduce_sum(maps * masks[..., 1:], axes) / (1 + area * side**2) + (
            1 - area
        ) ** 3 * tf.math.log(0.01 + area)
        colours, masks = tf.image.resize(images, (side, side)), tf.stop_gradient(masks)
        spread = tf.math.reduce_std(neighbours(colours, dilations, centre=True), 1, keepdims=True) + 0.1
        steps = tf.abs(neighbours(colours, dilations) - colours[:, None])
        affinity = tf.nn.softmax(-10 * tf.reduce_mean(steps / spread, -1, keepdims=True), 1)
        for _ in range(config.masks.iterations):
            masks = tf.reduce_sum(neighbours(masks, dilations) * affinity, 1)
        sure = (
            tf.cast(masks > tf.maximum(0.6 * tf.reduce_max(masks, axes, True), 0.2), tf.float32)
            * tags[:, None, None]
        )
        pseudo = tf.where(tf.reduce_sum(sure, -1, True) == 1, sure, 0)
        total = tf.reduce_sum(pixels := tf.reduce_sum(pseudo, axes), 1, True)
        surprise = -tf.reduce_sum(
            tf.reduce_mean(pseudo * tf.nn.log_softmax(logits), axes) * (total - pixels) / (total + 1), 1
        )
        surprise = tf.where(tf.reduce_all((pixels > 0) == (tags > 0), 1), surprise, 0)
        return tf.reduce_mean(
            tf.nn.sigmoid_cross_entropy_with_logits(tags[:, 1:], scores)
        ) + 2 * tf.reduce_mean(surprise)

    return net, loss


NETWORKS = {"volume": volume, "video": video, "weak-segmentation": weak}


def step_of(recipe):
    """The step, and the number of parameters that it trains."""
    (net, loss), optimizer = (
        NETWORKS[recipe.name](recipe.config, len(recipe.classes)),
        keras.optimizers.AdamW(recipe.config.lr),
    )

    @tf.function
    def step(inputs, targets):
        with tf.GradientTape() as tape:
            value = loss(inputs, targets)
        optimizer.apply(tape.gradient(value, net.trainable_variables), net.trainable_variables)

    return step, sum(int(np.prod(variable.shape)) for variable in net.trainable_variables)
